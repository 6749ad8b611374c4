# Real clients against the server. Granite is the conversion that test-reference keeps, so do not run the two at once.

.PHONY: test-clients clients-python

CLIENTS_PYTHON := $(if $(PYTHON_READY),$(CACHE)/clients-venv/bin/python,$(PYTHON))

clients-python:
	$(call cached_venv,clients)

test-clients: all clients-python
	$(CLIENTS_PYTHON) -m pytest -q --durations=5 --sluice $(PROGRAM) $(PYTEST_FLAGS) tests/clients
