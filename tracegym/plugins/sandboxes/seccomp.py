"""The system calls that bubblewrap refuses, because its namespaces and limits do not cover them."""

import errno
import struct

_X86_64, _I386, _ARM64 = 0xC000003E, 0x40000003, 0xC00000B7
#: The kinds of program that each machine runs, as in linux/audit.h.
MACHINES = {"x86_64": (_X86_64, _I386), "aarch64": (_ARM64,)}
#: memfd_create, shmget, msgget and semget hold memory that belongs to no process. add_key, request_key and
#: keyctl reach the user's keyring. On i386, socketcall and ipc hide which call is meant.
_REFUSED = {
    _X86_64: (319, 29, 68, 64, 248, 249, 250),
    _I386: (356, 395, 399, 393, 286, 287, 288, 102, 117),
    _ARM64: (279, 194, 186, 190, 217, 218, 219),
}
#: io_uring_setup, whose requests no filter sees, and memfd_secret.
_REFUSED_EVERYWHERE = (425, 447)
#: A virtual machine's sockets to its host are in no network namespace.
_SOCKET, _AF_VSOCK = {_X86_64: 41, _I386: 359, _ARM64: 198}, 40
_X32_CALLS = 0x40000000
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _KIND, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _REFUSE = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, 0x00050000 | errno.ENOSYS)


def seccomp_filter(machine: str) -> bytes:
    """Classic BPF. An instruction is (code, lines to skip if true, lines to skip if false, value)."""
    lines = [(_LOAD, 0, 0, _KIND)]
    for kind in MACHINES[machine]:
        block = [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_CALLS), _REFUSE]
        for number in (*_REFUSED[kind], *_REFUSED_EVERYWHERE):
            block += [(_IF_EQUAL, 0, 1, number), _REFUSE]
        block += [(_IF_EQUAL, 0, 3, _SOCKET[kind]), (_LOAD, 0, 0, _FIRST_ARGUMENT)]
        block += [(_IF_EQUAL, 0, 1, _AF_VSOCK), _REFUSE, _ALLOW]
        lines += [(_IF_EQUAL, 0, len(block), kind), *block]
    return b"".join(struct.pack("=HBBI", *line) for line in [*lines, _REFUSE])
