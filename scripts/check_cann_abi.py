#!/usr/bin/env python3
"""Compares the Ascend back end's declarations with CANN's public headers.

    scripts/check_cann_abi.py /usr/local/Ascend/cann/include /usr/local/Ascend/nnal/atb/latest/atb/cxx_abi_1/include

The folders are searched to any depth, so checkouts of CANN's repositories do as well. For every function it compares
the number, order, width and names of the arguments and the width of the result; a C++ compiler supplies the widths. It
also compares the constants, the size of HcclRootInfo and the fields of HcclCommConfig, and type-checks the ATB shim. A
symbol without a header is listed, and is not an error.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

BACK_END = Path(__file__).resolve().parent.parent / "devices/src/ascend"

# p is a pointer, f an f32, d an f64, b a bool, and a digit is an integer or an enum of that many bytes.
SCALARS = {"bool": "b", "f64": "d", "i8": "1", "i32": "4", "u32": "4", "DataType": "4", "Status": "4"}
SCALARS |= {"f32": "f", "i64": "8", "u64": "8", "usize": "8"}
# What an operator's pointer points to, so that a tensor cannot stand for a list.
POINTEES = {
    "Tensor": "aclTensor",
    "List": "aclTensorList",
    "Ints": "aclIntArray",
    "Scalar": "aclScalar",
    "Text": "char",
}
# Headers by which an include folder is recognised.
LANDMARKS = ["acl/acl.h", "aclnn/acl_meta.h", "aclnn_util.h", "hccl/hccl_types.h", "hccl.h", "atb/atb_infer.h"]

PROBE = """
#include <cstddef>
#include <cstdio>
#include <type_traits>
template <typename T> constexpr char Class() {
    if constexpr (std::is_pointer_v<T>) return 'p';
    else if constexpr (std::is_same_v<T, bool>) return 'b';
    else if constexpr (std::is_same_v<T, float>) return 'f';
    else if constexpr (std::is_same_v<T, double>) return 'd';
    else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) return '0' + sizeof(T);
    else return '?';
}
template <typename R, typename... A> void Print(const char *name, R (*)(A...)) {
    const char classes[] = {Class<A>()..., '>', Class<R>(), 0};
    std::printf("%s %s\\n", name, classes);
}
"""
# HCCL's headers include this one, which belongs to a C library that its repositories do not hold.
SECUREC = """
#pragma once
#include <cstddef>
typedef int errno_t;
#define EOK 0
errno_t memset_s(void *, size_t, int, size_t);
errno_t memcpy_s(void *, size_t, const void *, size_t);
"""


@dataclass
class Function:
    """A function as the back end declares it."""

    name: str
    arguments: list[tuple[str, str]]
    result: str

    def classes(self) -> str:
        return "".join(SCALARS.get(kind, "p") for _, kind in self.arguments) + ">" + SCALARS.get(self.result, "p")


def fields(text: str) -> list[tuple[str, str]]:
    return [(name, kind.strip()) for name, kind in re.findall(r"(\w+): ([^,]+)", text)]


def declared() -> tuple[list[Function], dict[str, int]]:
    """The functions and the constants of the back end."""
    api = (BACK_END / "cann/api.rs").read_text()
    table = api[api.index("\ncalls! {") : api.index("\nimpl Api {")]
    calls = re.findall(r"fn (\w+)\(([^)]*)\)\s*-> ([^;]+);", table)
    functions = [Function(name, fields(arguments), result) for name, arguments, result in calls]

    operators = (BACK_END / "cann/operators.rs").read_text()
    table = operators.split("\noperators! {")[1].split("\n}")[0]
    for name, arguments in re.findall(r"(\w+) \{([^}]*)\}", table):
        plan = [*fields(arguments), ("workspace_size", "*mut u64"), ("executor", "*mut Handle")]
        run = fields("workspace: Address, workspace_size: u64, executor: Handle, stream: Handle")
        functions += [Function(f"aclnn{name}GetWorkspaceSize", plan, "Status"), Function(f"aclnn{name}", run, "Status")]
        if (largest := f"aclnn{name}GetMaxWorkspaceSize") in operators:
            functions.append(Function(largest, plan, "Status"))
    constants = {name: int(value, 0) for name, value in re.findall(r"pub const (\w+): \w+ = (\w+);", api)}
    return functions, constants


def config_offsets() -> dict[str, int]:
    """Where the back end has each field of HcclCommConfig, by the field's plain name."""
    text = (BACK_END / "cann/collective.rs").read_text().split("struct Config {")[1].split("}")[0]
    offsets, end = {}, 0
    for name, kind in fields(text):
        alignment = int(SCALARS.get(kind, "1"))
        offsets[plain(name)] = start = -(-end // alignment) * alignment
        end = start + (int(array[1]) if (array := re.fullmatch(r"\[u8; (\d+)\]", kind)) else alignment)
    return offsets


def config_fields(headers: list[Path]) -> list[str]:
    """The fields of HcclCommConfig after its opaque beginning. Older releases have fewer."""
    texts = (header.read_text(errors="replace") for header in headers if header.name == "hccl_types.h")
    struct = re.search(r"struct HcclCommConfigDef \{(.*?)\}", next(texts, ""), flags=re.DOTALL)
    return re.findall(r"(\w+)(?:\[\w+\])?;", struct[1])[1:] if struct else []


def prototypes(headers: list[Path], names: set[str]) -> dict[str, tuple[Path, list[str]]]:
    """The first header that declares each name, and the text of its parameters."""
    found: dict[str, tuple[Path, list[str]]] = {}
    for header in headers:
        text = re.sub(r"/\*.*?\*/|//[^\n]*", " ", header.read_text(errors="replace"), flags=re.DOTALL)
        for before, name, parameters in re.findall(r"(\w+)[\s*]+((?:acl|Hccl)\w+)\s*\(([^()]*)\)[\w\s]*;", text):
            if name in names and before != "return":
                found.setdefault(
                    name, (header, [p.strip() for p in parameters.split(",") if p.strip() not in ("", "void")])
                )
    return found


def plain(name: str) -> str:
    return {"this": "self"}.get(name, name).replace("_", "").lower().removesuffix("optional")


def argument_differences(function: Function, parameters: list[str]) -> list[str]:
    differences = []
    for (ours, kind), parameter in zip(function.arguments, parameters, strict=False):
        words = re.findall(r"\w+", parameter)
        pointee = POINTEES.get(kind.removeprefix("Option<").removesuffix(">"))
        if plain(ours) != plain(words[-1]) or (pointee and pointee not in words):
            differences.append(f"{function.name}: `{ours}: {kind}` stands where the header has `{parameter}`")
    return differences


class Compiler:
    """The C++ compiler, with the include folders that the headers need."""

    def __init__(self, headers: list[Path], scratch: Path) -> None:
        (scratch / "securec.h").write_text(SECUREC)
        roots = [str(h)[: -len(mark)] for mark in LANDMARKS for h in headers if str(h).endswith("/" + mark)]
        self.command = [os.environ.get("CXX", "c++"), "-std=c++17", "-w", *(f"-I{r}" for r in [*roots, scratch])]
        self.scratch = scratch

    def complaints(self, *arguments: str | Path) -> str:
        done = subprocess.run([*self.command, *arguments], capture_output=True, text=True, check=False)
        return done.stderr[:2000] if done.returncode else ""

    def answers(self, includes: list[Path], statements: list[str]) -> dict[str, str]:
        """Runs statements that each print a name and a value."""
        source, program = self.scratch / "probe.cpp", self.scratch / "probe"
        lines = [*(f'#include "{header}"' for header in includes), PROBE, "int main() {", *statements, "}"]
        source.write_text("\n".join(lines))
        if complaints := self.complaints(source, "-o", program):
            sys.exit(f"The headers do not compile. Is a folder missing?\n{complaints}")
        output = subprocess.run([program], capture_output=True, text=True, check=True).stdout
        return dict(line.split() for line in output.splitlines())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, help="folders with CANN's and ATB's headers")
    headers = [header for folder in parser.parse_args().folders for header in sorted(folder.resolve().rglob("*.h"))]
    functions, constants = declared()
    found = prototypes(headers, {function.name for function in functions})
    if "aclInit" not in found:
        sys.exit("No header in these folders declares aclInit. Name the include folder of the CANN toolkit.")

    expected = {function.name: function.classes() for function in functions if function.name in found}
    statements = [f'Print("{name}", static_cast<decltype(&{name})>(nullptr));' for name in expected]
    if "HcclGetRootInfo" in found:
        constants["sizeof(HcclRootInfo)"] = constants["HCCL_ROOT_INFO_BYTES"]
        offsets = config_offsets()
        known = (field for field in config_fields(headers) if plain(field) in offsets)
        constants |= {f"offsetof(HcclCommConfig,{field})": offsets[plain(field)] for field in known}
    else:
        constants = {name: value for name, value in constants.items() if not name.startswith("HCCL_")}
    expected |= {name: str(value) for name, value in constants.items()}
    statements += [f'std::printf("{name} %lld\\n", static_cast<long long>({name}));' for name in constants]

    with tempfile.TemporaryDirectory() as scratch:
        compiler = Compiler(headers, Path(scratch))
        actual = compiler.answers(list(dict.fromkeys(header for header, _ in found.values())), statements)
        errors = [
            f"{name}: ours is {ours}, the header's {actual[name]}"
            for name, ours in expected.items()
            if ours != actual[name]
        ]
        has_atb = any(header.name == "atb_infer.h" for header in headers)
        if has_atb and (complaints := compiler.complaints("-fsyntax-only", BACK_END / "atb/shim.cpp")):
            errors.append(f"the ATB shim does not compile:\n{complaints}")
    for function in functions:
        errors += argument_differences(function, found[function.name][1]) if function.name in found else []

    print(f"Compared {len(found)} of {len(functions)} functions, and {len(constants)} constants and sizes.")
    print("The ATB shim was type-checked." if has_atb else "The ATB shim was not checked: there is no atb/atb_infer.h.")
    print("No header:", ", ".join(function.name for function in functions if function.name not in found) or "none")
    print("\n".join(errors) or "No differences.")
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
