"""The bundle as its users meet it: in their compilers, linkers and build systems."""

import dataclasses
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml

from mcu_core import ir
from mcu_core.base.errors import McuError
from mcu_core.base.origin import Origin
from mcu_core.codegen.layout import BundleLayout
from mcu_core.model.memory_format import TensorSpec
from mcu_core.stages.kernels import Kernel, KernelLibrary
from mcu_core.stages.registry import registry
from mcu_core.testing.kernels import KINDS, sample_operators
from tests.mcu_core.codegen.graphs import Net, bottlenecks, bundle, chain, random_graph, small_cnn

STRICT = ("-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror")


def run(*command, cwd):
    if not shutil.which(command[0]) and not (cwd / command[0]).exists():
        pytest.skip(f"{command[0]} is not installed")
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and not done.stderr, done.stdout + done.stderr
    return done.stdout


def unpack(artifact, folder):
    """Returns the sources to compile."""
    for path, data in artifact.files.items():
        file = folder / path.removeprefix("c/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
    return sorted(file for file in folder.iterdir() if file.suffix in (".c", ".S"))


def tuned(graph, target, **arguments):
    core = registry().targets[target]
    return bundle(graph, target=core, libraries=registry().kernel_libraries_for(core), **arguments)


def every_operator():
    ops = []
    for kind in KINDS:
        op = sample_operators(kind, 1)[0]
        named = {t: dataclasses.replace(t, name=f"{kind} {t.name}") for t in op.inputs + op.outputs}
        inputs, outputs = (tuple(named[t] for t in side) for side in (op.inputs, op.outputs))
        ops.append(dataclasses.replace(op, name=kind, inputs=inputs, outputs=outputs))
    inputs = dict.fromkeys(t for op in ops for t in op.inputs if t.data is None)
    return ir.Graph.of(ops, list(inputs), [t for op in ops for t in op.outputs])


def symbols(nm, file, cwd):
    """Names by type letter."""
    found = {}
    for line in run(nm, file, cwd=cwd).splitlines():
        found.setdefault(line.split()[-2], set()).add(line.split()[-1])
    return found


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_every_kernel_compiles_without_warnings_heap_or_mutable_globals(compiler, tmp_path):
    sources = unpack(tuned(every_operator(), "cortex-m4", name="Net_1"), tmp_path)
    flags = (*STRICT, "-O2", "-fno-stack-protector", "-U_FORTIFY_SOURCE", "-fno-pic", "-nostdlib")
    run(compiler, *flags, "-r", *sources, "-o", "all.o", cwd=tmp_path)
    found = symbols("nm", "all.o", tmp_path)
    assert set(found) <= set("TtRrUa")
    assert found["U"] <= {"memcpy", "memmove", "memset"}
    assert all(name.startswith("Net_1_") for name in found["T"] | found["R"])


@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m4", "cortex-m55"])
def test_a_cross_build_needs_only_string_functions_and_the_compilers_routines(target, tmp_path):
    toolchain = registry().targets[target].toolchain
    sources = unpack(tuned(small_cnn(), target), tmp_path)
    command = (toolchain.compiler, *toolchain.flags, *STRICT, "-nostdlib", "-r", *sources)
    run(*command, "-o", "all.o", cwd=tmp_path)
    found = symbols("arm-none-eabi-nm", "all.o", tmp_path)
    assert set(found) <= set("TtRrUa")
    assert found.get("U", set()) <= {"memcpy", "memmove", "memset", "__aeabi_uidiv", "__aeabi_idiv"}
    assert all(name.startswith("model_") for name in found["T"] | found["R"])


@pytest.mark.parametrize(
    "seed", [1, 2, *(pytest.param(s, marks=pytest.mark.slow) for s in range(3, 40))]
)
def test_random_graphs_compile_without_warnings(seed, tmp_path):
    sources = unpack(bundle(random_graph(seed)), tmp_path)
    run(("gcc", "clang")[seed % 2], *STRICT, "-O3", "-DMCUFLOW_TRACE", "-c", *sources, cwd=tmp_path)


def test_a_graph_without_layers_compiles_without_warnings(tmp_path):
    net = Net()
    run("gcc", *STRICT, "-c", *unpack(bundle(net.graph(net.input(3))), tmp_path), cwd=tmp_path)


def test_only_the_kernels_in_use_are_there():
    net = Net()
    files = bundle(net.graph(net.linear(net.input(1, 8), 4))).files
    kernels = {path for path in files if re.fullmatch(r"c/model_portable_\w+\.c", path)}
    assert kernels == {"c/model_portable_conv.c", "c/model_portable_dot.c"}


def test_equal_constants_are_stored_once():
    net = Net()
    x = net.linear(net.input(1, 16), 16)
    once = BundleLayout.of(bundle(net.graph(x)))
    y = dataclasses.replace(x, name="y")
    net.ops.append(dataclasses.replace(net.ops[0], name="again", inputs=(x,), outputs=(y,)))
    twice = BundleLayout.of(bundle(net.graph(y)))
    assert twice.constant_bytes == once.constant_bytes == 16 * 16 + 16 * 12
    assert [layer.constant_bytes for layer in twice.layers] == [once.constant_bytes, 0]


def test_the_same_graph_gives_the_same_files():
    first, second = (tuned(bottlenecks(), "cortex-m55", ram=20000) for _ in range(2))
    assert first.files == second.files and first.details == second.details


def test_the_header_describes_each_tensor():
    net = Net()
    graph = net.graph(net.input(1, 5, 7, 3), net.input(1, dtype="int32"))
    image = TensorSpec("image", (1, 3, 5, 7), "float32", (0, 2, 3, 1), "int8", 0.1, -128)
    graph = dataclasses.replace(graph, input_specs=(image, graph.input_specs[1]))
    header = bundle(graph, "kws").files["c/kws.h"].decode()
    macros = dict(re.findall(r"#define KWS_(\w+) (.+)", header))
    assert macros.items() >= {
        *{
            "ARENA_BYTES": "112",
            "STATE_BYTES": "0",
            "INPUT_COUNT": "2",
            "OUTPUT_COUNT": "2",
        }.items(),
        *{"INPUT0_BYTES": "105", "INPUT0_SCALE": "0.1f", "INPUT0_ZERO_POINT": "-128"}.items(),
        *{"INPUT0_SHAPE": "{1, 3, 5, 7}", "INPUT0_DIM_ORDER": "{0, 2, 3, 1}"}.items(),
        *{"INPUT0_TYPE": "int8_t", "OUTPUT1_TYPE": "int32_t", "OUTPUT1_SHAPE": "{1}"}.items(),
    }


@pytest.mark.parametrize(
    "text",
    ["*/ syntax error /*", "a\n#error b", "ends\\", "??/", "größe\u202e\0", "{{ x }} *\\\n/"],
)
def test_names_from_the_model_stay_in_comments(text, tmp_path):
    net = Net()
    net.inputs.append(ir.Tensor(text, (4,)))
    graph = net.graph(net.lookup(net.inputs[0]))
    op = dataclasses.replace(graph.ops[0], name=text, origin=Origin(text, (text,), text))
    unpack(bundle(dataclasses.replace(graph, ops=(op,))), tmp_path)
    run("gcc", *STRICT, "-fsyntax-only", "model.c", cwd=tmp_path)


def test_a_name_that_would_hide_a_standard_header_is_refused():
    with pytest.raises(McuError, match=r"string\.h"):
        bundle(chain(1), "String")


class Doubling(KernelLibrary):
    """Wrong on purpose, to show which kernel ran. It builds only where FANCY is defined."""

    name = "fancy-core"
    condition = "defined(FANCY)"

    def supports(self, target):
        return True

    def select(self, op, context):
        return Kernel(
            name="doubling",
            call="if ((uintptr_t)factors % 16 || (uintptr_t)scratch % 16) { return 9; }\n"
            "output0[0] = model_times(input0[0], factors[0]);",
            declarations="int8_t model_times(int8_t a, int8_t b);",
            sources={
                "model_times.c": "#include <stdint.h>\n"
                "int8_t model_times(int8_t a, int8_t b) { return a * b; }"
            },
            constants={"factors": np.full(5000, 2, np.int8)},
            scratch_bytes=3,
        )


@pytest.mark.parametrize(
    ("defines", "is_tuned"),
    [(["-DFANCY"], True), ([], False), (["-DFANCY", "-DMCUFLOW_PORTABLE"], False)],
)
def test_the_preprocessor_picks_a_kernel_and_the_other_costs_nothing(defines, is_tuned, tmp_path):
    net = Net()
    graph = net.graph(net.linear(net.input(1, 1), 1))
    sources = unpack(bundle(graph, libraries=[Doubling()]), tmp_path)
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "model.h"
        int main(void) {
            static int8_t arena[MODEL_ARENA_BYTES] __attribute__((aligned(16)));
            *(int8_t *)model_input(arena, 0) = 21;
            int status = model_invoke(arena, NULL);
            printf("%d", *(int8_t *)model_output(arena, 0));
            return status;
        }""")
    run("cc", *STRICT, *defines, *sources, "main.c", "-o", "main", cwd=tmp_path)
    right = ir.Interpreter(graph).run([np.array([21])])[0].item()
    assert right != 42 and int(run("./main", cwd=tmp_path)) == (42 if is_tuned else right)
    names = run("nm", "main", cwd=tmp_path)
    assert ("model_times" in names) == ("_factors" in names) == is_tuned
    assert ("model_portable_conv" in names) == ("_weights" in names) == (not is_tuned)


_APPLICATION = """
#include <cstdio>
#include <cstring>
#include "first.h"
#include "second.h"

#define LARGER (FIRST_ARENA_BYTES > SECOND_ARENA_BYTES ? FIRST_ARENA_BYTES : SECOND_ARENA_BYTES)
alignas(16) static uint8_t arena[LARGER], first_state[FIRST_STATE_BYTES];
static const int shape[] = FIRST_INPUT0_SHAPE;
static_assert(sizeof shape / sizeof *shape == FIRST_INPUT0_RANK, "rank");

template <typename T> static void show(void *data, size_t bytes) {
    for (size_t i = 0; i < bytes / sizeof(T); ++i) printf("%d ", static_cast<T *>(data)[i]);
}

int main() {
    if (first_input(arena, -1) || first_input(arena, FIRST_INPUT_COUNT)) return 1;
    if (first_output(arena, FIRST_OUTPUT_COUNT) || first_output(nullptr, 0)) return 2;
    if (!first_invoke(nullptr, first_state) || !first_invoke(arena + 4, first_state)) return 3;
    if (!first_invoke(arena, nullptr) || !first_invoke(arena, first_state + 1)) return 4;
    first_init(first_state);
    second_init(nullptr);
    for (int call = 1; call <= 3; ++call) {
        memset(first_input(arena, 0), 9 * call, FIRST_INPUT0_BYTES);
        memset(first_input(arena, 1), -call, FIRST_INPUT1_BYTES);
        if (first_invoke(arena, first_state)) return 5;
        show<FIRST_OUTPUT1_TYPE>(first_output(arena, 1), FIRST_OUTPUT1_BYTES);
        memset(second_input(arena, 0), 9 * call, SECOND_INPUT0_BYTES);
        if (second_invoke(arena, nullptr)) return 6;
        show<SECOND_OUTPUT0_TYPE>(second_output(arena, 0), SECOND_OUTPUT0_BYTES);
    }
}
"""


def _project(folder, target, main, text, **arguments):
    graphs = {"first": small_cnn(), "second": chain(2, (1, 3, 3, 8))}
    for name, graph in graphs.items():
        unpack(tuned(graph, target, name=name, **arguments), folder / "my models" / name)
    (folder / main).write_text(text)
    (folder / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.20)
        project(application C {"CXX" if main.endswith("cpp") else ""})
        add_subdirectory("my models/first")
        add_subdirectory("my models/second")
        add_executable(application {main})
        target_link_libraries(application PRIVATE first second)
        """)
    return graphs.values()


def test_two_models_share_an_arena_in_a_cpp_project_built_by_cmake(tmp_path):
    if not shutil.which("c++"):
        pytest.skip("c++ is not installed")
    graphs = _project(tmp_path, "cortex-m55", "main.cpp", _APPLICATION)
    run("cmake", "-B", "build", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    first, second = map(ir.Interpreter, graphs)
    expected = []
    for call in (1, 2, 3):
        expected += [*first.run([np.full(192, 9 * call), np.full(6, -call)])[1].flat]
        expected += [*second.run([np.full(72, 9 * call)])[0].flat]
    assert list(map(int, run("./build/application", cwd=tmp_path).split())) == expected


def test_cmake_cross_builds_the_assembly_from_the_c_flags_alone(tmp_path):
    toolchain = registry().targets["cortex-m4"].toolchain
    if not shutil.which(toolchain.compiler):
        pytest.skip(f"{toolchain.compiler} is not installed")
    main = """#include "first.h"\n#include "second.h"
        int main(void) { return first_invoke(0, 0) + second_invoke(0, 0); }"""
    _project(tmp_path, "cortex-m4", "main.c", main)
    settings = {
        "SYSTEM_NAME": "Generic",
        "C_COMPILER": toolchain.compiler,
        "C_FLAGS": " ".join(toolchain.flags),
        "EXE_LINKER_FLAGS": "-nostartfiles -e main",
        "TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
    }
    run("cmake", "-B", "build", *(f"-DCMAKE_{k}={v}" for k, v in settings.items()), cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    linked = symbols("arm-none-eabi-nm", "build/application", tmp_path)["T"]
    assert {"first_invoke", "second_invoke"} <= linked and "first_portable_conv" not in linked
    assert list(tmp_path.glob("build/**/*.S.o*"))


def test_cmake_links_a_required_library_or_says_how_to(tmp_path):
    if not shutil.which("cmake"):
        pytest.skip("cmake is not installed")
    unpack(bundle(chain(1), requires=["some-nn"]), tmp_path / "model")
    top = "cmake_minimum_required(VERSION 3.20)\nproject(top C)\n{}\nadd_subdirectory(model)\n"
    (tmp_path / "CMakeLists.txt").write_text(top.format(""))
    failed = subprocess.run(["cmake", "-B", "build"], cwd=tmp_path, capture_output=True, text=True)
    assert failed.returncode and "SOME_NN_LIBRARY" in failed.stderr
    library = "add_library(some-nn INTERFACE)\ntarget_compile_definitions(some-nn INTERFACE SEEN)"
    (tmp_path / "CMakeLists.txt").write_text(top.format(library))
    run("cmake", "-B", "build", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", cwd=tmp_path)
    assert "-DSEEN" in (tmp_path / "build/compile_commands.json").read_text()


def test_the_manuals_example_classifies(tmp_path):
    manual = (Path(__file__).parents[3] / "docs/c-bundle.md").read_text()
    net = Net()
    graph = net.graph(net.linear(net.input(1, 3), 50))
    spec = dataclasses.replace(graph.input_specs[0], dtype="float32", scale=0.05, zero_point=-3)
    graph = dataclasses.replace(graph, input_specs=(spec,))
    main = "int main(void) { const float x[] = {1.5f, -9, 0.33f}; start(); return classify(x); }\n"
    sources = unpack(bundle(graph), tmp_path)
    (tmp_path / "main.c").write_text(re.search(r"```c\n(.*?)```", manual, re.DOTALL)[1] + main)
    run("cc", *STRICT, *sources, "main.c", "-lm", "-o", "main", cwd=tmp_path)
    (scores,) = graph.start()([np.array([[1.5, -9, 0.33]], np.float32)])
    assert subprocess.run([tmp_path / "main"]).returncode == scores.argmax() > 0


def test_the_zephyr_module_lists_every_source(tmp_path):
    sources = unpack(tuned(small_cnn(), "cortex-m55"), tmp_path)
    folder = (
        tmp_path / yaml.safe_load((tmp_path / "zephyr/module.yml").read_text())["build"]["cmake"]
    )
    listed = re.findall(r"\.\./\S+", (folder / "CMakeLists.txt").read_text())
    assert sorted((folder / path).resolve() for path in listed) == sources
