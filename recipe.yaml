# What a package holds. Libraries are picked here by name; their versions are in pyproject.toml.
# After changing `glibc` or `environments`, run `make lock`.

# The oldest C library that a host may have. Everything is chosen or compiled for it, and the gates run on it.
glibc: "2.28"

# Built from source, since no portable wheel exists.
compiled: [llama-cpp-python]

# Each has a lock in runtime/locks/. Each holds the Python that pyproject.toml requires.
environments:
  # The runtime of the cpu flavour: what workers run in.
  cpu:
    libraries: &runtime
      - gguf
      - grpcio
      - jinja2
      - llama-cpp-python
      - llguidance
      - numba
      - peft
      - protobuf
      - pydantic
      - pypdfium2
      - sentencepiece
      - torch
      - transformers
    groups: [gates]
    from_conda:
      torch: pytorch {version} cpu_mkl*
      numba: numba {version}

  # The runtime of the cuda flavour. PyPI's torch is the CUDA build, and brings NVIDIA's libraries as wheels.
  cuda:
    libraries: *runtime
    groups: [gates]
    from_conda:
      numba: numba {version}
    # PyPI's sympy refuses the mpmath that the tests run on.
    tools: [sympy]

  # What the agent is frozen from. It has no model library, so none can slip into the agent.
  agent:
    libraries:
      - backports-zstd
      - cryptography
      - eclipse-zenoh
      - fastapi
      - grpcio
      - httpx
      - huggingface-hub
      - nvidia-ml-py
      - platformdirs
      - prometheus-client
      - protobuf
      - psutil
      - pydantic
      - pynacl
      - python-multipart
      - rich
      - typer
      - uvicorn
    groups: [package]
    # grpcio needs a C++ library, and the builder's own may need a newer glibc.
    tools: [libstdcxx]

  # Compiles llama.cpp, strips and compresses the runtime, and isolates the gates.
  toolchain:
    tools:
      - binutils
      - bubblewrap
      - cmake
      - gxx_linux-64 14.*
      - ninja
      - patchelf
      - scikit-build-core
      - sysroot_linux-64 {glibc}.*
      - wheel
      - zstd

  # Compiles llama.cpp for cards. It runs on the libraries that torch brings, so this must be torch's CUDA version.
  cuda-toolchain:
    extends: [toolchain]
    tools: [cuda-version 13.0.*, cuda-cudart-dev, cuda-driver-dev, cuda-nvcc-impl, libcublas-dev]

  # .venv
  development:
    extends: [cpu, agent]
    groups: [bootstrap, development]

# Each flavour adds its own to these lists.
every_flavour:
  # One library for each kind of CPU; the best that the host supports is picked at run time.
  llama_options: [GGML_NATIVE=OFF, GGML_BACKEND_DL=ON, GGML_CPU_ALL_VARIANTS=ON, GGML_CCACHE=OFF, LLAVA_BUILD=OFF]
  # Left out of the runtime, in order. `*` also matches `/`, and `!` takes files back.
  prune:
    - bin/*
    - "!bin/python"
    - "!bin/python3.??"
    - "!bin/torch_shm_manager"
    - CACHEDIR.TAG # or backups would pass over the installed runtime
    - compiler_compat/*
    - conda-meta/*
    - etc/*
    - include/*
    - man/*
    - sbin/*
    - x86_64-conda*
    - share/*
    - "!share/baton/*"
    - "!share/licenses/*"
    - "!share/zoneinfo/*"
    - lib/cmake/*
    - lib/pkgconfig/*
    - lib/terminfo
    - lib/python3.1
    - lib/libpython3* # bin/python is linked statically
    - lib/libprotoc.*
    - lib/libompd.*
    - lib/libarcher*
    # Tcl/Tk, and the parts of the standard library that only a developer uses.
    - lib/libtcl*
    - lib/itcl*
    - lib/tcl*
    - lib/libtk*
    - lib/tk*
    - lib/tdbc*
    - lib/thread*
    - lib/sqlite*
    - lib/python*/lib-dynload/_tkinter*
    - lib/python*/tkinter/*
    - lib/python*/turtledemo/*
    - lib/python*/idlelib/*
    - lib/python*/lib2to3/*
    - lib/python*/ensurepip/*
    - "*/site-packages/*/tests/*"
    - "*/site-packages/hf_xet/*" # downloads, and a worker has no network
    - "*/site-packages/torch/include*"
    - "*/site-packages/torch/share*"
    - "*/site-packages/torch/bin/*"
    - "!*/site-packages/torch/bin/torch_shm_manager"
    - "*.pyc" # compiled afresh, in a form that stays valid
    - "*.a"
  # Only large files that the gates load, since stripping can damage a library.
  strip:
    - bin/python3.??
    - lib/libcrypto.so.*
    - lib/libstdc++.so.*
    - lib/python*/site-packages/llvmlite/binding/libllvmlite.so
    - lib/python*/site-packages/numpy/_core/_multiarray_umath.*.so
    - lib/python*/site-packages/tokenizers/*.so

flavours:
  cpu:
    toolchain: toolchain
    prune:
      # MKL's other interfaces, and the threading layers that baton_worker.tuning does not choose.
      # Every CPU kernel stays: AMD's processors load `def`.
      - lib/libmkl_blacs*
      - lib/libmkl_cdft*
      - lib/libmkl_gf_*
      - lib/libmkl_intel_ilp64*
      - lib/libmkl_intel_thread*
      - lib/libmkl_scalapack*
      - lib/libmkl_sequential*
      - lib/libmkl_tbb_thread*
    strip:
      - lib/libdnnl.so.*
      - lib/libprotobuf.so.*
      - lib/libtorch_cpu.so
      - lib/libtorch_python.so

  cuda:
    toolchain: cuda-toolchain
    # Compute capabilities, without the dot. `make package CARD_ARCHITECTURES="80 90"` chooses others.
    card_architectures: [75, 80, 86, 89, 90, 100, 120]
    llama_options: [GGML_CUDA=ON, GGML_CUDA_NCCL=OFF]
    # Where llama.cpp finds cuBLAS, under site-packages.
    llama_libraries: [nvidia/cu13/lib]
    prune:
      - "*/site-packages/nvidia/*/include/*"
      # torch sends some operations to Triton when it is there, and Triton then needs a C compiler on the host.
      - "*/site-packages/triton/*"
      # Plug-ins for MPI, InfiniBand and the like. Nothing loads them, and they need libraries from the host.
      - "*/nvidia/cu13/lib/libcufile_rdma.*"
      - "*/nvidia/cu13/lib/libcusolverMg.*"
      - "*/nvidia/cu13/lib/libnvblas.*"
      - "*/nvidia/nvshmem/lib/nvshmem_*"
      - "*/numba/np/ufunc/tbbpool.*"
    # PyPI's torch and NVIDIA's libraries would take these three from the host. Once loaded, ours are used instead.
    relink:
      - bin/python3.?? --add-needed libgcc_s.so.1 --add-needed libstdc++.so.6 --add-needed libz.so.1
      - lib/python*/site-packages/torch/bin/torch_shm_manager --add-rpath $ORIGIN/../../../..

# The import gate loads these, and every module of the worker and the contract.
imports:
  - gguf
  - google.protobuf
  - grpc
  - jinja2
  - llama_cpp
  - llguidance
  - numba
  - numpy
  - peft
  - pydantic
  - pypdfium2
  - safetensors
  - sentencepiece
  - tokenizers
  - torch
  - transformers
