"""`python -m zimage` is the `zimage` command."""

from zimage.cli import main

if __name__ == "__main__":
    main()
