"""Create or update explora's automations on the configured Prefect server."""

from explora.flows.launching.automations import install_automations

print("Installed", " and ".join(install_automations()))
