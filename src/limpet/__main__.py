"""`python -m limpet`, which is also how `torchrun -m limpet` starts it."""

from limpet.cli import main

if __name__ == "__main__":  # a sweep's workers import this module again
    main()
