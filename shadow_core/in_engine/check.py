"""`doctor` runs this for each installed engine: is all that its plugin relies on there?"""

import sys

from shadow_core.base.errors import ShadowError
from shadow_core.in_engine import plugin


def main(package: str) -> None:
    try:
        hooks = plugin.checked(package)
        hooks.check()
    except ShadowError as error:
        sys.exit(f"\nverdict: {error}")
    warning = hooks.version_warning()
    verdict = f"{hooks.engine} has every hook and attribute"
    print(f"\nverdict: {verdict}" + (f", but {warning}" if warning else ""))


if __name__ == "__main__":
    main(sys.argv[1])
