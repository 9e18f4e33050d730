import sys

from train_exporter.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
