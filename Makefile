TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
# libibverbs looks for a file named after its private ABI.
PRIVATE_ABIS := 34 57 59 64 65

.PHONY: all guest-programs

all:
	cargo build --release --workspace
	@for abi in $(PRIVATE_ABIS); do ln -sf libferroce.so "$(TARGET)/release/libferroce-rdmav$$abi.so"; done

guest-programs: all
	$(MAKE) -s -j$$(nproc) -C tests/programs OUT=$(TARGET)/guest

-include packaging/packaging.mk
