"""Builds the Cython modules; everything else about the package is in pyproject.toml."""

import os
import shutil
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

# Cython looks for the declarations of shardwise.core.x in shardwise/core/x.pxd, and an sdist has no such folder.
declarations = Path("build", "declarations")
package = declarations / "shardwise" / "core"
package.mkdir(parents=True, exist_ok=True)
for header in Path("core").glob("*.pxd"):
    shutil.copy2(header, package)

optimization = [] if "-O" in os.environ.get("CFLAGS", "") else ["-O2"]  # Python's own -O3 only builds slower
extensions = [
    Extension(
        f"shardwise.core.{source.stem}",
        [source.as_posix()],
        include_dirs=[numpy.get_include()],
        define_macros=[
            ("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"),
            ("NPY_TARGET_VERSION", "NPY_2_0_API_VERSION"),
        ],
        extra_compile_args=[*optimization, "-g0", "-fno-plt"],
    )
    for source in sorted(Path("core").glob("*.pyx"))
]

setup(
    ext_modules=cythonize(extensions, build_dir="build", include_path=[str(declarations)], language_level=3),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
