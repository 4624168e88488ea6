"""What the kernel enforces on a worker: no network, and no life after its agent.

Neither needs privileges or user namespaces. The filter is written out here, not built with libseccomp, because it is
ten instructions and must also hold in a pip install, where that library may be absent.
"""

import ctypes
import errno
import os
import signal
import socket
import struct

_PR_SET_PDEATHSIG, _PR_SET_NO_NEW_PRIVS = 1, 38
_SYS_SOCKET, _SYS_PRCTL, _SYS_SECCOMP, _SYS_IO_URING_SETUP = 41, 157, 317, 425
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


class _Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def die_with(parent_pid: int) -> None:
    _system_call(_SYS_PRCTL, _PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:  # it died before the signal was armed
        raise SystemExit(f"The agent (process {parent_pid}) is gone.")


def deny_network() -> None:
    """Deny every thread of this process, and its children, all sockets but Unix ones."""
    instructions = b"".join(struct.pack("=HBBI", *instruction) for instruction in _ONLY_UNIX_SOCKETS)
    program = _Program(len(_ONLY_UNIX_SOCKETS), instructions)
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
