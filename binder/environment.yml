# conda-forge's torch is built for the CPU; PyPI's brings gigabytes of CUDA libraries.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu>=2.13
  - jupyterlab>=4
  - pip
