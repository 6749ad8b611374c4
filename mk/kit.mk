# The GPU kit: one archive that tests and times the back end on a host with no network. See docs/gpu.md.

.PHONY: cuda-kit unpacked-kit cuda-test cuda-bench

KIT := $(BUILD)/sluice-cuda-kit.tar.gz
KIT_FOLDER := $(BUILD)/tests/cuda/kit
# test_pcs needs the stand-in.
KIT_TESTS := $(addprefix $(KIT_FOLDER)/,$(filter-out test_pcs,$(notdir $(filter $(BUILD)/tests/cuda/%,$(C_TESTS)))))
KIT_TOOLS := $(KIT_FOLDER)/write_twin $(KIT_FOLDER)/time_requests
KIT_PROGRAMS := $(KIT_FOLDER)/sluice $(KIT_TOOLS) $(KIT_TESTS)
TEST_OBJECTS += $(call objects,$(wildcard tests/cuda/kit/*.c))

$(KIT_FOLDER)/sluice: $(TOOL_OBJECTS) $(BUILD)/page.o
$(KIT_TOOLS): %: %.o
$(KIT_TESTS): $(KIT_FOLDER)/%: $(BUILD)/tests/cuda/%.o $(KIT_FOLDER)/one_test.o $(BUILD)/support.a
$(KIT_FOLDER)/test_steps: $(STEP_CHECK_OBJECTS)

# They find the kit's libraries by RPATH, which unlike RUNPATH also serves the libraries' own needs.
$(KIT_PROGRAMS): $(BUILD)/internal.a
	@mkdir -p $(@D)
	$(call say,LINK)$(LINK) -Wl,--strip-debug,--disable-new-dtags,-rpath,'$$ORIGIN/../lib' \
	    $(call wraps,$(filter %.o,$^)) $(filter %.o,$^) $(filter %/support.a,$^) $< -lcmocka $(LIBS) -o $@

# The back end must be the first prerequisite. One test program opens a driver before it lists its tests.
KIT_PARTS := $(KIT_PROGRAMS) $(STANDIN) always
pack_kit = $(call say,PACK)$(ON_STANDIN) tests/cuda/kit/pack $@ 'Sluice $(VERSION), $(1)' $< $(KIT_PROGRAMS)

$(KIT): $(BUILD)/$(BACKEND) $(KIT_PARTS)
	$(call pack_kit,CUDA $(TOOLKIT) for $(addprefix sm_,$(ARCHITECTURES)))

cuda-kit:
	@scripts/install-packages build test cuda
	+@$(call with_nvcc,$(KIT))

# For a host that has both a GPU and a network. The reports are left in $(BUILD).
BENCH_FOLDER ?= $(BUILD)/gpu-bench

unpacked-kit: cuda-kit
	@rm -rf $(KIT:.tar.gz=) && tar -C $(BUILD) -xf $(KIT)

cuda-test: unpacked-kit
	cd $(BUILD) && sluice-cuda-kit/check && sluice-cuda-kit/sanitize

cuda-bench: unpacked-kit
	@mkdir -p $(BENCH_FOLDER)
	cd $(BUILD) && sluice-cuda-kit/bench --folder $(abspath $(BENCH_FOLDER))

# What tests/cuda/test_kit.py rehearses: the same, but with the kernels as PTX that the stand-in can read.
$(KIT_FOLDER)/rehearsal.tar.gz: $(TEST_BACKEND) $(KIT_PARTS)
	$(call pack_kit,for the stand-in only)

# It is packed anew each time, so only for the tests that want it.
check-cuda: $(if $(filter tests/cuda tests/cuda/ tests/cuda/test_kit.py%,$(CUDA_ONLY)),$(KIT_FOLDER)/rehearsal.tar.gz)
