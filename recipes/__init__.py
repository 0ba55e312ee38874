"""The bundled recipes, as YAML files beside this one."""
