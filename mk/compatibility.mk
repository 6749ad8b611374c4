# Checks today's program and library against the release that they must stay compatible with.

.PHONY: test-compatibility released

RELEASED_COMMIT := b9cef21
CACHED_RELEASE := $(CACHE)/released-$(RELEASED_COMMIT)
# A checkout of that commit. One that is named on the command line must be built already.
RELEASED ?= $(CACHED_RELEASE)

$(CACHED_RELEASE):
	@scripts/install-packages git
	@git cat-file -e '$(RELEASED_COMMIT)^{commit}' 2>/dev/null || { \
	    echo 'The history of this checkout lacks the released commit $(RELEASED_COMMIT). Run' \
	         '`git fetch --unshallow`, or set RELEASED to a built checkout of it.' >&2; false; }
	@rm -rf $@.part && mkdir -p $@.part
	git archive $(RELEASED_COMMIT) | tar -x -C $@.part
	@mv $@.part $@

# Without this make's variables: the release is always built with its own defaults, less the debugging information.
released: | $(filter $(CACHED_RELEASE),$(RELEASED))
ifeq ($(RELEASED),$(CACHED_RELEASE))
	@env -u MAKEFLAGS -u BUILD -u CFLAGS -u WERROR $(MAKE) --no-print-directory -j$(JOBS) -C $(RELEASED) \
	    CFLAGS=-O2 build/sluice build/libsluice.so
endif

test-compatibility: released $(PYTHON_READY)
	@scripts/install-packages locales
	@$(MAKE) $(PARALLEL) $(PROGRAM) $(BUILD)/libsluice.so
	$(PYTHON) -m pytest -q --durations=5 --sluice $(PROGRAM) --released=$(RELEASED) \
	    --granite=$(CACHE)/granite-$(RELEASED_COMMIT).slab -m '' $(PYTEST_FLAGS) \
	    $(or $(filter tests/compatibility%,$(ONLY)),tests/compatibility)
