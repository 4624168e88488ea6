"""`python -m llama_cpp.server`, after loading this CPU's variant of our portable build, which the binding does not."""

from llama_cpp.server.__main__ import main

from baton_worker.fast.library import start

if __name__ == "__main__":
    start()
    main()
