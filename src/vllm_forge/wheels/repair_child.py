"""`auditwheel repair` for any architecture: PLATFORM ARGUMENT...

auditwheel repairs a wheel of another architecture, but its --plat accepts only the host's tags.
"""

import argparse
import logging
import sys

from auditwheel import main_repair

if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    parser = argparse.ArgumentParser("auditwheel")
    main_repair.configure_parser(parser.add_subparsers())
    options = parser.parse_args(["repair", *sys.argv[2:]])
    options.PLAT = sys.argv[1]
    sys.exit(main_repair.execute(options, parser))
