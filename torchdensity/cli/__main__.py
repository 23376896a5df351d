"""For ``python -m torchdensity.cli`` and ``torchrun -m torchdensity.cli``."""

from torchdensity.cli import main

if __name__ == "__main__":
    main()
