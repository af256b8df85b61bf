# Builds the C programs that run in guests into $(OUT).
#   NAME.c or NAME/*.c   the program NAME
#   common/*.c           a library that every program may use
#   preload/NAME.c       NAME.so, for LD_PRELOAD
CFLAGS ?= -O2 -g
override CFLAGS += -std=gnu17 -D_GNU_SOURCE= -Wall -Wextra -Werror -pthread -fPIC -MMD -MP -I. -Icommon
LDLIBS = -Wl,--as-needed -lrdmacm -libverbs -ldl -lm

objects = $(patsubst %.c,$(OUT)/obj/%.o,$(wildcard $1))
folders := $(filter-out common preload,$(patsubst %/,%,$(sort $(dir $(wildcard */*.c)))))
programs := $(addprefix $(OUT)/,$(basename $(wildcard *.c)) $(folders))
preloads := $(patsubst preload/%.c,$(OUT)/%.so,$(wildcard preload/*.c))

all: $(programs) $(preloads)

$(OUT)/obj/%.o: %.c
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) -c $< -o $@

$(OUT)/common.a: $(call objects,common/*.c)
	@mkdir -p $(@D)
	rm -f $@ && $(AR) rcs $@ $^

$(preloads): $(OUT)/%.so: $(OUT)/obj/preload/%.o
	$(CC) $(CFLAGS) $(LDFLAGS) -shared $< $(LDLIBS) -o $@

.SECONDEXPANSION:
$(programs): $(OUT)/%: $$(call objects,$$*.c $$*/*.c $$*/*/*.c) $(OUT)/common.a
	$(CC) $(CFLAGS) $(LDFLAGS) -rdynamic $^ $(LDLIBS) -o $@

-include $(wildcard $(OUT)/obj/*.d $(OUT)/obj/*/*.d $(OUT)/obj/*/*/*.d)
