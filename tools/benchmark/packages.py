"""The Debian source packages that are measured, and what each set of them may be used for."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

WHOLE_LIBRARY = "whole-library"


@dataclasses.dataclass(frozen=True)
class Project:
    package: str
    options: str = ""  # For CMake.
    targets: str = ""
    # A library has no program, so all its objects are linked into one that keeps its whole API.
    programs: Sequence[str] = (WHOLE_LIBRARY,)
    language: str = "C++"
    cmake_dir: str = "."
    # For bash in the source directory, with the program as "$@". Every build must print the same.
    check: str = ""
    own_level: str = ""  # What its CMakeLists.txt puts after our -Oz, with no setting to stop it.
    loader: str = ""  # The program to run, where `programs` is a shared library.


_SAMPLES = [f"sample{number}_unittest" for number in range(1, 11)]
BENCHMARK = (
    Project(
        "googletest",
        "-Dgtest_build_samples=ON -DBUILD_GMOCK=OFF",
        programs=[f"googletest/{sample}" for sample in _SAMPLES],
    ),
    Project(
        "leveldb",
        "-DLEVELDB_BUILD_TESTS=OFF -DLEVELDB_BUILD_BENCHMARKS=OFF -DHAVE_SNAPPY=0",
        programs=["leveldbutil"],
    ),
    Project("yaml-cpp", "-DYAML_CPP_BUILD_TESTS=OFF", programs=["util/parse"]),
    Project("tinyxml2", "-Dtinyxml2_BUILD_TESTING=ON", programs=["xmltest"]),
    Project("lua5.4", programs=["lua"], language="C"),
)
# With the benchmark's projects, what the builtin policy is trained on.
LIBRARIES = (
    Project(
        "benchmark",
        "-DBENCHMARK_ENABLE_TESTING=OFF -DGENERIC_LIB_VERSION=1 -DGENERIC_LIB_SOVERSION=1",
    ),
    Project("box2d", "-DBOX2D_BUILD_UNIT_TESTS=OFF -DBOX2D_BUILD_TESTBED=OFF"),
    Project("google-glog", "-DWITH_GFLAGS=OFF -DWITH_GTEST=OFF -DWITH_UNWIND=OFF"),
    Project("pugixml"),
    Project("fmtlib", "-DFMT_TEST=OFF -DFMT_DOC=OFF"),
    Project("lerc"),
    Project("gflags"),
    Project("double-conversion"),
    Project("graphite2", targets="graphite2"),
    Project("libpolyclipping", cmake_dir="cpp"),
    Project("fastcdr", "-DEPROSIMA_BUILD_TESTS=OFF"),
    Project("console-bridge"),
    Project("imath"),
    Project("libuv1", "-DLIBUV_BUILD_TESTS=OFF", "uv_a", language="C"),
    Project("json-c", "-DDISABLE_WERROR=ON", "json-c", language="C"),
    Project("libogg", language="C"),
    Project(
        "libevent",
        "-DEVENT__LIBRARY_TYPE=STATIC -DEVENT__DISABLE_OPENSSL=ON -DEVENT__DISABLE_TESTS=ON "
        "-DEVENT__DISABLE_SAMPLES=ON -DEVENT__DISABLE_BENCHMARK=ON",
        "event_static",
        language="C",
    ),
    Project("openjpeg2", "-DBUILD_CODEC=OFF", language="C"),
)
# Never trained on. Settings are chosen on these.
VALIDATION = (
    Project("tinyobjloader"),
    Project("muparser", "-DENABLE_OPENMP=OFF -DENABLE_SAMPLES=OFF"),
    Project("libebml"),
    Project("uchardet", "-DBUILD_BINARY=OFF"),
    Project(
        "cmark",
        "-DCMARK_SHARED=OFF -DCMARK_TESTS=OFF",
        programs=["src/cmark"],
        language="C",
        check='"$@" --smart test/spec.txt',
    ),
    Project(
        "lz4",
        programs=["lz4"],
        targets="lz4cli",
        language="C",
        cmake_dir="build/cmake",
        check='"$@" -9c lib/lz4.c | cksum; "$@" -9c lib/lz4.c | "$@" -dc',
    ),
    Project("ninja-build", targets="ninja", programs=["ninja"]),
    Project("libjsoncpp", "-DJSONCPP_WITH_TESTS=OFF -DBUILD_OBJECT_LIBS=OFF"),
    Project("unittest++", "-DUTPP_INCLUDE_TESTS_IN_BUILD=OFF"),
    Project("libsquish"),
    Project("libyaml", language="C"),
    Project(
        "jansson",
        "-DJANSSON_BUILD_DOCS=OFF -DJANSSON_WITHOUT_TESTS=ON -DJANSSON_EXAMPLES=OFF",
        language="C",
    ),
    Project("cjson", "-DENABLE_CJSON_TEST=OFF -DENABLE_CUSTOM_COMPILER_FLAGS=OFF", language="C"),
)

_NOISE = (
    "python3 -c \"import random, sys, wave; w = wave.open(sys.stdout.buffer, 'wb'); "
    "w.setparams((1, 2, 8000, 0, 'NONE', '')); w.writeframes(random.Random(0).randbytes(64000))\""
)
# Never trained on, and never used to choose a setting.
BLIND = (
    Project(
        "jsonnet",
        "-DBUILD_TESTS=OFF",
        "jsonnet",
        ["jsonnet"],
        check='"$@" examples/comprehensions.jsonnet',
        own_level="-O3",
    ),
    Project(
        "soundtouch",
        targets="soundstretch",
        programs=["soundstretch"],
        check=f'{_NOISE} | "$@" stdin stdout -tempo=20 -pitch=3 | cksum',
        own_level="-Ofast",
    ),
    Project(
        "taglib",
        "-DBUILD_EXAMPLES=ON -DBUILD_BINDINGS=OFF -DWITH_ZLIB=OFF",
        "tagreader",
        ["examples/tagreader"],
        check='"$@" tests/data/*.{mp3,flac,ogg,m4a}',
    ),
    Project(
        "wabt",
        "-DBUILD_TESTS=OFF -DBUILD_LIBWASM=OFF",
        "wat2wasm",
        ["wat2wasm"],
        check='"$@" wasm2c/examples/rot13/rot13.wat --output=- | cksum',
    ),
    Project(
        "qhull",
        targets="qconvex",
        programs=["qconvex"],
        language="C",
        check='(echo 3 300; seq 900 | awk "{print sin(\\$1 * \\$1)}") | "$@" o',
    ),
    Project(
        "tidy-html5",
        "-DBUILD_SHARED_LIB=OFF",
        "tidy",
        ["tidy"],
        "C",
        check='"$@" -q -indent README.md 2>&1 || [ $? = 1 ]',
    ),
    Project(
        "zopfli",
        "-DZOPFLI_DEFAULT_RELEASE=OFF",
        "zopfli",
        ["zopfli"],
        "C",
        check='"$@" -c README | cksum',
    ),
)
ALL = BENCHMARK + LIBRARIES + VALIDATION + BLIND


def named(names: str) -> list[Project]:
    """Some projects of the sets that may be looked at, by their packages' names."""
    known = {project.package: project for project in BENCHMARK + LIBRARIES + VALIDATION}
    return [known[name] for name in names.split()]
