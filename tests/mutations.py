"""Breaks one rule of the algebra or the tile analysis at a time, and shows that the tests notice. `make mutations`."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
ALGEBRA, SKIPPING, TIES = "test_algebra.py", "test_skipping.py", "test_spellings.py -k ties"
SHORTCUTS, SCALES = "test_shortcuts.py", "test_scales.py"

# The rule, its file, the text that is replaced, what replaces it, and the tests that must then fail.
MUTATIONS = [
    ("rescaling", "algebra/online.py", "state[shift] - moved[shift]", "moved[shift] - moved[shift]", ALGEBRA),
    ("binomial weights", "algebra/online.py", "math.comb(moment.degree, degree)", "1", ALGEBRA),
    ("merging", "algebra/online.py", "states.rebased(node, states.theirs, moved)", "states.theirs[node]", ALGEBRA),
    ("row factors", "algebra/sums.py", "* numerator / denominator", "* numerator * denominator", ALGEBRA),
    ("zeroed rows", "algebra/zeroing.py", "shows_any.where(by, 1)", "by", "test_zeroing.py"),
    ("terms", "algebra/terms.py", '-x if node.op == "sub" else x', "x", "test_terms.py"),
    ("joined products", "plan/strands.py", "1 if x.factor is factor else x.factor", "1", "test_terms.py"),
    ("ignored maxima", "algebra/shifts.py", '"minimum" if a == b:', '"minimum":', ALGEBRA),
    ("idle guards", "algebra/shifts.py", "not number < 1:", "not number < 99:", "test_shifts.py"),
    ("earlier maxima", "algebra/stabilisers.py", "and may_go(args[0])", "", "test_shifts.py"),
    ("shared ties", "algebra/derivatives.py", "g / sum_over(cast(tied, x.dtype), node.over)", "g", TIES),
    ("one accumulator", "tile/build.py", "onto and const(1, node.dtype)", "None", "test_summed_scores.py"),
    ("pieces", "tile/pieces.py", "Piece(second, cut)", "Piece(second, 0)", "test_hopper.py -k padded"),
    ("diagonals", "emit/gluon/fragments.py", "column + 1 < line", "column < line", "test_hopper.py -k diagonal"),
    ("lagging pivots", "algebra/lagging.py", "_LAG = 3.0", "_LAG = 30.0", SHORTCUTS),
    ("plain weights", "algebra/lagging.py", "                return False", "                pass", SHORTCUTS),
    ("folded exponents", "tile/folding.py", "_LARGEST_OFFSET = 64.0", "_LARGEST_OFFSET = 1e30", SHORTCUTS),
    ("absorbed factors", "tile/absorbing.py", "self.terms[term] * reciprocal", "self.terms[term] * 1.5", SCALES),
    ("idle masks", "tile/folding.py", 'x.apply("fma", 0.0, total)', "total", SCALES),
    ("rounded masks", "algebra/masking.py", 'mask.apply("eq", 0)', 'mask.apply("le", 0)', SCALES),
    ("scaled pivots", "algebra/scales.py", "plain.apply(scaled.op, scaled.args[1])", "plain", SCALES),
    ("wide heads", "tile/build.py", "where(value, 0)", "where(value, value)", "test_programs.py -k wide_head"),
    ("nested sums", "plan/unrolling.py", "len(node.over) < 2", "len(node.over) < 9", "test_ties.py -k same_bits"),
    ("concatenations", "algebra/indices.py", "        offset += size\n", "", "test_programs.py -k sinks"),
    ("differences", "algebra/bounds.py", 'of_bounds("sub", a.low, b.high)', 'of_bounds("sub", a.low, b.low)', SKIPPING),
    ("a tile's last column", "plan/ranges.py", "(self.blocks[columns] - 1))", "(self.blocks[columns] - 2))", SKIPPING),
    ("the second pass", "plan/skipping.py", "~looks_dead | is_dead)", "TRUE)", SKIPPING),
    ("masked ties", "plan/skipping.py", "found > number", "found >= number", f"{SKIPPING} -k first_maximum"),
    ("bounds on scores", "plan/ranges.py", "_SLACK = 1.02", "_SLACK = 0.1", SKIPPING),
    ("a strip's rows", "plan/ranges.py", '.apply("eq", index(strips))', '.apply("ne", index(strips))', SKIPPING),
    ("empty rows", "plan/constants.py", 'self.below(node.apply("abs"), math.inf)', "TRUE", SKIPPING),
]  # fmt: skip


def is_caught(file, old, new, tests):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(shutil.copytree(ROOT / "src" / "softfuse", Path(folder, "softfuse")), file)
        assert path.read_text().count(old) == 1, f"{file} no longer has {old!r}"
        path.write_text(path.read_text().replace(old, new))
        command = [sys.executable, "-m", "pytest", "-x", "-q", *f"tests/{tests}".split()]
        result = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": folder}, capture_output=True)
        return result.returncode == 1


if __name__ == "__main__":
    missed = 0
    for rule, *mutation in (x for x in MUTATIONS if x[0] in sys.argv[1:] or not sys.argv[1:]):
        caught = is_caught(*mutation)
        missed += not caught
        print(f"{'caught' if caught else 'MISSED':8}{rule}", flush=True)
    sys.exit(bool(missed))
