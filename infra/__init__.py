"""The artifact store, MLflow, child processes and the sandbox. Importing this loads none of them."""
