"""`python -m vllm_forge`, which is how a bundle's launcher starts the toolkit."""

from vllm_forge.cli.program import main

main()
