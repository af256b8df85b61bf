TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))

BUILD_PACKAGES := gcc libc6-dev libclang-dev libibverbs-dev
SANDBOX_PACKAGES := qemu-system-x86 python3 python3-pip kmod file iproute2 zstd
DEMO_PACKAGES := ibverbs-utils rdmacm-utils perftest iproute2
GUEST_PACKAGES := qemu-system-x86 mmdebstrap debian-archive-keyring e2fsprogs cpio kmod xz-utils librdmacm-dev
MIDDLEWARE_PACKAGES := ucx-utils openmpi-bin libopenmpi-dev
DEBUGGING_PACKAGES := gdb strace valgrind
LINT_PACKAGES := shellcheck python3-venv
TEST_PACKAGES := $(sort $(BUILD_PACKAGES) $(SANDBOX_PACKAGES) $(DEMO_PACKAGES) $(GUEST_PACKAGES) $(MIDDLEWARE_PACKAGES) $(LINT_PACKAGES) $(DEBUGGING_PACKAGES))

MAKEFLAGS += --no-print-directory
.PHONY: all demo test test-all bench guest-programs

# The command is built without the libraries in it, since they lie beside it.
all:
	cargo build --release --workspace --no-default-features
	@cd "$(TARGET)/release" && links=$$(./ferroce link-names) && for link in $$links; do [ -L $$link ] || ln -s libferroce.so $$link; done

demo:
	@tests/need $(BUILD_PACKAGES) $(DEMO_PACKAGES)
	@$(MAKE) all
	@printf '\n=== The direct device: no kernel module, no root, no emulation\n'
	"$(TARGET)/release/ferroce" run --private -- tests/guest/demo 127.0.0.1
	@printf "\n=== The kernel's rxe, in a throw-away guest\n"
	@tests/need $(SANDBOX_PACKAGES)
	"$(TARGET)/release/ferroce" sandbox -- tests/guest/demo 192.0.2.1

test:
	@tests/need $(TEST_PACKAGES)
	@tests/portable tests/everything

test-all:
	@tests/need $(TEST_PACKAGES)
	@tests/portable tests/everything --include-ignored

# `make bench ARGS=--help` lists the options.
bench:
	@tests/need $(BUILD_PACKAGES) $(DEMO_PACKAGES) $(GUEST_PACKAGES) ucx-utils
	@tests/bench $(ARGS)

guest-programs: all
	$(MAKE) -j$$(nproc) -C tests/programs OUT=$(TARGET)/guest CC=$(or $(GUEST_CC),$(CC))

-include packaging/packaging.mk
