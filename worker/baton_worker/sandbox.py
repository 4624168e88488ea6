"""What the kernel enforces on a worker: no network, and no life after its agent. A job may give up all else too.

None of it needs privileges or user namespaces. The filters are written out here, not built with libseccomp, because
they are short and must also hold in a pip install, where that library may be absent.
"""

import ctypes
import errno
import os
import signal
import socket
import struct
from collections.abc import Sequence

_PR_SET_PDEATHSIG, _PR_SET_NO_NEW_PRIVS = 1, 38
_SYS_SOCKET, _SYS_CAPSET, _SYS_PRCTL, _SYS_SECCOMP, _SYS_IO_URING_SETUP = 41, 126, 157, 317, 425
_CAPABILITY_VERSION_3 = 0x20080522
_SECCOMP_SET_MODE_FILTER, _SECCOMP_FILTER_FLAG_TSYNC = 1, 1
_AUDIT_ARCH_X86_64, _X32_SYSCALL_BIT = 0xC000003E, 0x40000000

# Classic BPF over struct seccomp_data. An instruction is (code, skip if true, skip if false, operand).
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _DENY = 0x7FFF0000, 0x00050000 | errno.EACCES
_ONLY_UNIX_SOCKETS = (
    (_LOAD, 0, 0, _ARCHITECTURE),
    (_IF_EQUAL, 0, 7, _AUDIT_ARCH_X86_64),  # the 32-bit calling conventions number their calls differently
    (_LOAD, 0, 0, _NUMBER),
    (_IF_AT_LEAST, 5, 0, _X32_SYSCALL_BIT),
    (_IF_EQUAL, 4, 0, _SYS_IO_URING_SETUP),  # a ring can open sockets without the system call
    (_IF_EQUAL, 0, 2, _SYS_SOCKET),
    (_LOAD, 0, 0, _FIRST_ARGUMENT),
    (_IF_EQUAL, 0, 1, socket.AF_UNIX),
    (_RETURN, 0, 0, _ALLOW),
    (_RETURN, 0, 0, _DENY),
)

# None of these names a path, a socket or another process, or makes a descriptor.
_COMPUTING_CALLS = (
    {"read": 0, "write": 1, "close": 3, "writev": 20, "exit": 60, "exit_group": 231}
    | {"mmap": 9, "mprotect": 10, "munmap": 11, "brk": 12, "mremap": 25, "madvise": 28}
    | {"rt_sigaction": 13, "rt_sigprocmask": 14, "rt_sigreturn": 15, "sigaltstack": 131, "restart_syscall": 219}
    | {"sched_yield": 24, "getpid": 39, "gettid": 186, "futex": 202, "getrandom": 318}
    | {"gettimeofday": 96, "time": 201, "clock_gettime": 228}
)
_ONLY_COMPUTING = (
    (_LOAD, 0, 0, _ARCHITECTURE),
    (_IF_EQUAL, 0, len(_COMPUTING_CALLS) + 1, _AUDIT_ARCH_X86_64),
    (_LOAD, 0, 0, _NUMBER),
    *((_IF_EQUAL, len(_COMPUTING_CALLS) - place, 0, number) for place, number in enumerate(_COMPUTING_CALLS.values())),
    (_RETURN, 0, 0, _DENY),
    (_RETURN, 0, 0, _ALLOW),
)


class _Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def die_with(parent_pid: int) -> None:
    _system_call(_SYS_PRCTL, _PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:  # it died before the signal was armed
        raise SystemExit(f"The agent (process {parent_pid}) is gone.")


def deny_network() -> None:
    """Deny every thread of this process, and its children, all sockets but Unix ones."""
    _install(_ONLY_UNIX_SOCKETS)


def deny_all_but_computing() -> None:
    """From here on this process, which must have one thread, has only its memory and the descriptors that it holds."""
    if os.geteuid() == 0:  # root's capabilities reach beyond its own process even through `madvise`
        header, none = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
        _system_call(_SYS_CAPSET, ctypes.addressof(header), ctypes.addressof(none))
    _install(_ONLY_COMPUTING)


def _install(instructions: Sequence[tuple[int, int, int, int]]) -> None:
    program = _Program(len(instructions), b"".join(struct.pack("=HBBI", *each) for each in instructions))
    try:
        _system_call(_SYS_PRCTL, _PR_SET_NO_NEW_PRIVS, 1)
        _system_call(_SYS_SECCOMP, _SECCOMP_SET_MODE_FILTER, _SECCOMP_FILTER_FLAG_TSYNC, ctypes.addressof(program))
    except OSError as error:
        raise SystemExit(
            f"The kernel refused the seccomp filter that keeps a worker off the network ({error.strerror}). "
            "Baton needs Linux on x86-64 with CONFIG_SECCOMP_FILTER."
        ) from None


def _system_call(number: int, *arguments: int) -> None:
    padded = (number, *arguments, 0, 0, 0)  # prctl insists that unused arguments are zero
    if ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, padded)) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
