"""The vLLM adapter. vLLM runs in child processes, and only the programs in `inside` import it."""
