"""What a job may ask for, and how many there may be. The command line reads this, so it imports nothing."""

MAX_EPOCHS = 1_000
MAX_BATCH_EXAMPLES = 256
MAX_RANK = 1_024
MAX_SEED = 2**63 - 1
MAX_VALIDATION_SHARE = 0.5

# Jobs that have not ended, paused ones too. Each holds its examples on the coordinator's disk.
MAX_OPEN_JOBS = 32
MAX_OPEN_JOBS_OF_A_KEY = 4
# Of the jobs that have ended, the latest keep their records, and the latest few of each key keep their checkpoints.
KEPT_RECORDS = 1_000
KEPT_CHECKPOINTS = 4
KEPT_DAYS = 7
