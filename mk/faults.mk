# Tests under faults and crashes. `make test` tries a sample of the points, and `make test-faults` all.

.PHONY: test-faults

FAULTS := $(BUILD)/tests/faults
FAULT_TESTS := $(filter $(FAULTS)/%,$(C_TESTS))
TEST_OBJECTS += $(addprefix $(FAULTS)/,drive.o inject.o sweep.o workbench.o)

$(FAULT_TESTS): $(FAULTS)/workbench.o
$(filter $(FAULTS)/test_failing_%,$(C_TESTS)): $(FAULTS)/inject.o $(FAULTS)/sweep.o
$(FAULTS)/test_crashes: $(FAULTS)/drive.o

test-faults: $(FAULT_TESTS) all $(PYTHON_READY)
	@for program in $(FAULT_TESTS); do $$program all || exit; done
	$(PYTHON) -m pytest -q --sluice $(PROGRAM) --kills 200 tests/faults
