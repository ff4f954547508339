# The targets import TensorFlow and the other dependencies from the Python that Bazel runs.

package(default_visibility = ["//visibility:public"])

py_library(
    name = "tfper",
    srcs = glob(["tfper/**/*.py"]),
    data = ["tfper/py.typed"],
    imports = ["."],
)

py_library(
    name = "example_support",
    srcs = [
        "examples/atari.py",
        "examples/cartpole.py",
        "examples/double_dqn.py",
        "examples/dqn.py",
        "examples/experiment.py",
        "examples/quiet.py",
        "examples/report.py",
    ],
    imports = ["examples"],
)

[
    py_binary(
        name = source[len("examples/"):-len(".py")],
        srcs = [source],
        deps = [
            ":example_support",
            ":tfper",
        ],
    )
    for source in glob([
        "examples/apex.py",
        "examples/blind_cliffwalk.py",
        "examples/dqn_*.py",
        "examples/her_bit_flip.py",
        "examples/rainbow_atari.py",
        "examples/sac_mujoco.py",
        "examples/td3_lap.py",
    ])
]

py_library(
    name = "test_support",
    testonly = True,
    srcs = glob([
        "benchmarks/*.py",
        "devices/**/*.py",
        "examples/*.py",
        "tests/support/*.py",
    ]) + ["tests/conftest.py"],
    data = glob([
        "docs/*.md",
        "docs/results/*",
        "tests/fixtures/*",
    ]) + [
        "README.md",
        "pyproject.toml",
    ],
    deps = [":tfper"],
)

[
    py_test(
        name = source[len("tests/"):-len(".py")].replace("/", "_"),
        size = "large",
        srcs = [
            source,
            "tests/main.py",
        ],
        args = [source],
        main = "tests/main.py",
        deps = [":test_support"],
    )
    for source in glob(["tests/**/test_*.py"])
]
