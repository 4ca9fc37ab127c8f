"""hab against the real agents and the real clients, inside the rig (see rig.py).

    python .ci/interop.py [--slow] [unittest's options, such as -k Copilot or -k fault_checks]

The checks are in the *_checks.py files beside this one. --slow adds a tool that takes ten minutes.
Where the rig cannot run, this says why and exits with status 77.
"""

import sys
import unittest

import rig

CANNOT_RUN = 77


def load_tests(loader, *_):
    return loader.loadTestsFromNames(sorted(path.stem for path in rig.HERE.glob("*_checks.py")))


if __name__ == "__main__":
    if rig.inside():
        unittest.main(argv=[word for word in sys.argv if word != "--slow"], verbosity=2)
    elif rig.obstacle():
        print(f"The real agents cannot run here: {rig.obstacle()}")
        sys.exit(CANNOT_RUN)
    else:
        sys.exit(rig.run([str(rig.ROOT / "sdk/bin/python"), __file__, *sys.argv[1:]]))
