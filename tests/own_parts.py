"""A user's runners, costs and problems, as the text of their modules."""

# The fake compiler's object has 14 bytes besides its text.
COST = """
    import os, gin

    @gin.configurable
    def price(path, per_byte=0.25):
        return per_byte * (os.path.getsize(path) - 14)

    @gin.register
    class Priced:
        def __init__(self, per_byte=0.25):
            self.per_byte = per_byte

        def __call__(self, path):
            return price(path, self.per_byte)
"""

# Larger is better here, so whatever goes by our sizes learns the opposite.
CONTRARY = """
    import gin
    from compiler_opt.rl.inlining_runner import InliningRunner

    @gin.configurable
    class Contrary(InliningRunner):
        def __init__(self, clang_path, llvm_size_path, launcher_path, moving_average_decay_rate,
                     start=3000.5):
            super().__init__(clang_path, llvm_size_path, launcher_path, moving_average_decay_rate)
            self.start = start

        def _compile_fn(self, file_paths, tf_policy_path, reward_only):
            trace, size = super()._compile_fn(file_paths, tf_policy_path, reward_only)
            return trace, self.start - size
"""

EXTENDED = """
    import gin
    from compiler_opt.rl.inlining_runner import InliningRunner

    @gin.configurable
    class Extended(InliningRunner):
        def extra_features(self, file_paths, features):
            saved = 40 if features["callee_users"] == 1 else 10
            return {"growth": features["cost_estimate"] - saved}
"""

# It compiles nothing. For each line of a fake module, the best action is its users less 1.
CHOOSER = """
    import gin
    from compiler_opt.problems.choice import Choice
    from compiler_opt.rl.compilation_runner import CompilationRunner

    @gin.configurable
    class Chooser(CompilationRunner):
        problem = Choice("users", actions=3)

        def _compile_fn(self, file_paths, tf_policy_path, reward_only):
            decider, cost = self.decider(file_paths, tf_policy_path), 0.5
            with open(file_paths[0]) as file:
                for line in file.readlines()[1:]:
                    users = int(line.split()[1])
                    cost += abs(decider.decide({"count": users}, default=1) - (users - 1))
            return decider.trace(), cost
"""

URGENCY = """
    import gin
    from compiler_opt.llvm.session import Advisor
    from compiler_opt.problems import priority
    from compiler_opt.problems.problem import Problem

    class AllLate(Advisor):
        def advise(self, question):
            return 0.0

    @gin.configurable
    class Urgency(Problem):
        name = decision = "urgency"
        probe_module = priority.PROBLEM.probe_module
        is_per_function = True

        def options(self, base, is_learned):
            return priority.PROBLEM.options(base, is_learned)

        def default_advisor(self):
            return AllLate()

        def advice(self, action):
            return float(action)
"""
