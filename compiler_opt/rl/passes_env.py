"""Passes-v0: an episode builds one module's pipeline, a pass at a time.

To weigh an object, each step runs `opt` and then clang. To count IR instructions, the module stays
in one process, which is far faster.
"""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from compiler_opt import errors
from compiler_opt.base import files, progress, settings
from compiler_opt.compiling import module_compiler
from compiler_opt.compiling.settings import Compile
from compiler_opt.data import corpus as corpora
from compiler_opt.llvm import living_module, objects, process, toolchain
from compiler_opt.problems import support
from compiler_opt.rl import compilation_runner, costs, own_runner
from compiler_opt.rl.settings import Collect

STOP, OWN_PIPELINE = "stop", "own-pipeline"
IR_INSTRUCTIONS = "ir-instructions"
# Those that are sound in one module of a larger program. Alone, instcombine would abort unless one
# round is enough.
_PASSES = """adce aggressive-instcombine always-inline argpromotion bdce called-value-propagation
    callsite-splitting consthoist constmerge constraint-elimination correlated-propagation dce
    deadargelim div-rem-pairs dse early-cse<memssa> elim-avail-extern float2int function-attrs
    globaldce globalopt gvn gvn-hoist indvars inferattrs inline instcombine<no-verify-fixpoint>
    instsimplify ipsccp jump-threading lcssa licm loop-deletion loop-idiom loop-rotate loop-simplify
    loop-sink loop-unroll lower-constant-intrinsics lower-expect lower-switch mem2reg memcpyopt
    mergefunc mergereturn mldst-motion nary-reassociate reassociate rpo-function-attrs sccp
    simple-loop-unswitch simplifycfg sink slsr sroa tailcallelim""".split()
_OPCODES = """add alloca and ashr bitcast br call extractvalue fadd fcmp fdiv fmul fsub
    getelementptr icmp insertvalue inttoptr invoke landingpad load lshr mul or phi ptrtoint resume
    ret sdiv select sext shl srem store sub switch trunc udiv unreachable urem xor zext""".split()
_FEATURES = (*_OPCODES, "instructions", *living_module.COUNTED)
_FAILURES = (process.ToolError, errors.ObjectError)
_AS_IT_IS = "-disable-llvm-passes"


class _State(NamedTuple):
    ir: bytes  # Empty where a living module holds it.
    counts: living_module.Counts
    size: float


class PassesEnv(gymnasium.Env):
    """A step's reward is the cost that its pass saved, as a share of the plain object's."""

    def __init__(
        self,
        data_path: str | os.PathLike[str],
        *,
        clang_path: str | None = None,
        opt_path: str | None = None,
        module_filter: str | None = None,
        max_steps: int = 64,
        step_seconds: float = 60,
        cost: Callable[..., Any] | str | None = None,
    ) -> None:
        """`cost` is "ir-instructions", or as `Collect.cost`. By default gin's, or object text."""
        how = settings.configured(Collect)
        if how.runner or how.reward == costs.SPILL_COST:
            raise errors.Error(
                "Passes-v0 compiles by itself and rewards a whole module, so it cannot use "
                "Collect.runner or Collect.reward='spill_cost'. Unset that, or give a `cost`."
            )
        if isinstance(cost, str) and cost != IR_INSTRUCTIONS:
            raise errors.Error(f"cost is {cost!r}, and must be a function or {IR_INSTRUCTIONS!r}.")
        chosen = None if isinstance(cost, str) else cost or how.cost
        self._cost = own_runner.cost_from(chosen) if chosen else objects.text_size
        corpus = corpora.load(os.fspath(data_path), module_filter)
        clang = support.find_compiler(clang_path, corpus.origin.get("compiler"))
        if not (opt := opt_path or toolchain.companion(clang.path, "opt")):
            raise errors.ToolchainError(
                f"Passes-v0 needs LLVM's opt beside {clang.path}. Debian has it in llvm-N. Or give "
                "opt_path."
            )
        self._opt, self._max_steps = toolchain.locate(os.fspath(opt), "opt_path"), max_steps
        self._limits = settings.configured(Compile).limits._replace(seconds=step_seconds)
        edits, self._modules = settings.configured(corpora.FlagEdits), corpus.modules
        self._compiler = module_compiler.ModuleCompiler(
            clang.path, None, self._limits, edits, corpus.command_override
        )
        listed = process.run([self._opt, "--print-passes"]).stdout.decode()
        known = set(re.findall(r"^  ([\w-]+)", listed, re.M))
        passes = (name for name in _PASSES if name.partition("<")[0] in known)
        self.action_names = [STOP, OWN_PIPELINE, *passes]
        self.feature_names = [*_FEATURES, "size", "default_size", "steps"]
        self.action_space = gymnasium.spaces.Discrete(len(self.action_names))
        self.observation_space = gymnasium.spaces.Box(
            -64, 64, (len(self.feature_names),), np.float32
        )
        self._defaults: dict[corpora.Module, float] = {}  # 0 for one that is of no use.
        self._taken: list[str] = []
        self._is_running = False
        self._living = _living(clang, self._limits) if cost == IR_INSTRUCTIONS else None

    def close(self) -> None:
        if self._living:
            self._living.close()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Starts on a random module that has code, or on `options["module"]`, unoptimised."""
        super().reset(seed=seed)
        name, self._taken, self._is_running = (options or {}).get("module"), [], False
        for index in self.np_random.permutation(len(self._modules)):
            self._module = module = self._modules[index]
            if name not in (None, module.name) or self._defaults.get(module) == 0:
                continue
            try:
                bitcode = files.read_bytes(module.file_paths[0])
                if module not in self._defaults:
                    self._defaults[module] = self._plain_size(bitcode)
                self._state = self._weighed(self._clang(bitcode, _AS_IT_IS, "-emit-llvm"))
            except _FAILURES as error:
                progress.say(f"failed {module.name}: {error}")
                self._defaults[module] = 0
            if self._defaults[module]:
                self._is_running = True
                return self._observe(), self._info()
        which = f"no module called {name} that" if name else "no module that"
        raise errors.CorpusError(f"the corpus has {which} compiles and has code.")

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """A pass that crashes or hangs changes nothing, and truncates the episode."""
        name, before = self._name(action), self._state.size
        try:
            self._state = self._after(name)
        except _FAILURES as error:
            self._is_running = False
            return self._observe(), 0.0, False, True, self._info() | {"error": str(error)}
        self._taken += [name] if name != STOP else []
        is_cut = name != STOP and len(self._taken) >= self._max_steps
        self._is_running = name != STOP and not is_cut
        reward = (before - self._state.size) / self._defaults[self._module]
        return self._observe(), reward, name == STOP, is_cut, self._info()

    def size_after(self, action: Any) -> float | None:
        """What an action would give, for a search. None if its pass fails."""
        try:
            return self._after(self._name(action), keeps=False).size
        except _FAILURES:
            return None

    @property
    def ir(self) -> str:
        """The module as it is now, for features of your own."""
        return self._text().decode(errors="replace")

    def _name(self, action: Any) -> str:
        if not self._is_running:
            raise gymnasium.error.ResetNeeded("no episode is under way. Call reset.")
        if not 0 <= int(action) < len(self.action_names):
            raise ValueError(
                f"the action is {action}, and must be 0 to {len(self.action_names) - 1}."
            )
        return self.action_names[int(action)]

    def _plain_size(self, bitcode: bytes) -> float:
        if self._living:
            return self._weighed(self._clang(bitcode, "-emit-llvm"), keeps=False).size
        return self._size(bitcode)

    def _text(self) -> bytes:
        return _unnamed(self._living.text()) if self._living else self._state.ir

    def _after(self, name: str, keeps: bool = True) -> _State:
        if name == STOP:
            return self._state
        if name == OWN_PIPELINE:
            ir = self._clang(self._text(), "-emit-llvm")
        elif self._living:
            counts = self._living.run(name, keeps=keeps)
            return _State(b"", counts, counts["instructions"])
        else:
            with tempfile.TemporaryDirectory(prefix="compiler-opt-") as directory:
                files.write_atomically(path := f"{directory}/module", self._state.ir)
                words = [self._opt, "-S", f"-passes={name}", path]
                ir = _unnamed(bytes(process.run(words, self._limits).stdout))
        return self._state if ir == self._state.ir else self._weighed(ir, keeps)

    def _weighed(self, ir: bytes, keeps: bool = True) -> _State:
        if not self._living:
            return _State(ir, living_module.counts_in(ir), self._size(ir, _AS_IT_IS))
        counts = self._living.load(ir) if keeps else living_module.counts_in(ir)
        return _State(b"", counts, counts["instructions"])

    def _run(self, directory: str, module: bytes, flags: tuple[str, ...]) -> str:
        files.write_atomically(path := f"{directory}/module", module)
        command = self._compiler.command((path, self._module.file_paths[1]))
        if "-emit-llvm" in flags:
            command = [word for word in command if word != "-emit-obj"]
        more = [w for flag in flags for w in ((flag,) if "-cc1" in command else ("-Xclang", flag))]
        process.run([*command, *more, "-o", output := f"{directory}/output"], self._limits)
        return output

    def _clang(self, module: bytes, *flags: str) -> bytes:
        with tempfile.TemporaryDirectory(prefix="compiler-opt-") as directory:
            return _unnamed(files.read_bytes(self._run(directory, module, flags)))

    def _size(self, module: bytes, *flags: str) -> float:
        with tempfile.TemporaryDirectory(prefix="compiler-opt-") as directory:
            cost = self._cost(self._run(directory, module, flags))
        return compilation_runner.checked_cost(cost, self._cost)

    def _observe(self) -> np.ndarray:
        counts: list[float] = [self._state.counts.get(name, 0) for name in _FEATURES]
        counts += [self._state.size, self._defaults[self._module], len(self._taken)]
        return np.arcsinh(counts).astype(np.float32)

    def _info(self) -> dict[str, Any]:
        default, size = self._defaults[self._module], self._state.size
        sizes = {
            "default_size": default,
            "policy_size": size,
            "saving": costs.saving(default, size),
        }
        return {"module": self._module.name, "passes": ",".join(self._taken), **sizes}


def _living(clang: toolchain.Compiler, limits: process.Limits) -> living_module.LivingModule:
    living = living_module.LivingModule(clang, limits)
    try:
        living.start()
    except process.ToolError as error:
        raise errors.ToolchainError(
            f"cost={IR_INSTRUCTIONS!r} needs the libLLVM of {clang.path}, as a shared library. "
            f"Use a clang that has one, such as Debian's, or leave `cost` out.\n{error.stderr}"
        ) from None
    return living


def _unnamed(ir: bytes) -> bytes:
    """Without the first line, which names a temporary file."""
    return ir.partition(b"\n")[2] if ir.startswith(b"; ModuleID") else ir
