"""What a package must prove. Each gate is a program that ships in the runtime, and fails by its exit status."""

from baton_worker import tuning

# Gates run under a worker's settings, before any numerical library loads. The runtime holds only what those choose.
tuning.apply()
