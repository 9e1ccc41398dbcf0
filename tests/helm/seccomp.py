"""Compiles deploy/seccomp.json with libseccomp, as container runtimes do."""

import ctypes
import json

from chart import ROOT

ALLOW, ERRNO = 0x7FFF0000, 0x00050000
OPERATORS = {"SCMP_CMP_EQ": 4, "SCMP_CMP_MASKED_EQ": 7}


class Comparison(ctypes.Structure):
    _fields_ = [
        ("index", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("value", ctypes.c_uint64),
        ("value_two", ctypes.c_uint64),
    ]


def write_filter(kind, file):
    """Ours without io_uring stands for `RuntimeDefault`, which allows more."""
    profile = json.loads((ROOT / "deploy/seccomp.json").read_text())
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    assert profile["defaultAction"] == "SCMP_ACT_ERRNO"
    context = ctypes.c_void_p(library.seccomp_init(ERRNO | profile["defaultErrnoRet"]))
    for rule in profile["syscalls"]:
        assert rule["action"] == "SCMP_ACT_ALLOW"
        if kind == "RuntimeDefault" and "io_uring_setup" in rule["names"]:
            continue
        tests = [
            Comparison(it["index"], OPERATORS[it["op"]], it["value"], it.get("valueTwo", 0))
            for it in rule.get("args", [])
        ]
        array = (Comparison * len(tests))(*tests)
        for name in rule["names"]:
            number = library.seccomp_syscall_resolve_name(name.encode())
            assert library.seccomp_rule_add_array(context, ALLOW, number, len(tests), array) == 0, (
                name
            )
    assert library.seccomp_export_bpf(context, file.fileno()) == 0
    library.seccomp_release(context)
    file.seek(0)
