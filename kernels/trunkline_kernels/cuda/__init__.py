"""The operations in Numba CUDA, for NVIDIA GPUs from sm_80 on."""

import numpy as np

# numba-cuda 0.30 refers to this alias, which NumPy 2.5 removed.
vars(np).setdefault("row_stack", np.vstack)
