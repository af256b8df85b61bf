//! A Soft-RoCE provider for libibverbs.
