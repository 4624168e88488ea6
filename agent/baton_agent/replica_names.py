"""A replica is an ordinary listing. The first has its deployment's name, and the others NAME#2, NAME#3 and so on.

Any of them can be the one that stays when there are to be fewer, so a deployment need not have a first.
"""

MOST_REPLICAS = 64
_MARK = "#"  # which no model's name has


def replica_name(deployment: str, number: int) -> str:
    return deployment if number == 1 else f"{deployment}{_MARK}{number}"


def deployment_of(name: str) -> str:
    return name.partition(_MARK)[0]


def number_of(name: str) -> int:
    return int(name.partition(_MARK)[2] or 1)


def belongs_to(name: str, deployment: str) -> bool:
    return deployment_of(name).lower() == deployment.lower()
