"""Finds the packages and builds the Cython modules; everything else is in pyproject.toml."""

import os
import shutil
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, find_packages, setup

# These install as sub-packages. A checkout also has links to them in src/shardwise, and an sdist has not.
FOLDERS = ("core", "dist", "kernels", "plugins")
packages = {*find_packages("src"), *(f"shardwise.{name}" for name in FOLDERS)}
packages |= {f"shardwise.{folder}.{name}" for folder in FOLDERS for name in find_packages(folder)}

# Cython looks for the declarations of shardwise.core.x in shardwise/core/x.pxd, and an sdist has no such folder.
declarations = Path("build", "declarations")
for header in Path("core").rglob("*.pxd"):
    package = declarations / "shardwise" / header.parent
    package.mkdir(parents=True, exist_ok=True)
    shutil.copy2(header, package)

optimization = [] if "-O" in os.environ.get("CFLAGS", "") else ["-O2"]  # Python's own -O3 only builds slower
extensions = [
    Extension(
        ".".join(["shardwise", *source.with_suffix("").parts]),
        [source.as_posix()],
        include_dirs=[numpy.get_include()],
        define_macros=[
            ("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"),
            ("NPY_TARGET_VERSION", "NPY_2_0_API_VERSION"),
        ],
        extra_compile_args=[*optimization, "-ftree-vectorize", "-g0", "-fno-plt"],
    )
    for folder in FOLDERS
    for source in sorted(Path(folder).rglob("*.pyx"))
]

setup(
    packages=sorted(packages),
    ext_modules=cythonize(extensions, build_dir="build", include_path=[str(declarations)], language_level=3),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
