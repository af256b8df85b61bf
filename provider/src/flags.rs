//! Refuses the bits of a mask that we would otherwise ignore in silence.

use crate::error::Result;

/// For a mask in which another bit can only be a mistake.
pub fn check_known(bits: u32, known: u32, field: &'static str) -> Result<()> {
    let unknown = bits & !known;
    require!(
        unknown == 0,
        EINVAL,
        "{field} has unknown bits {unknown:#x}"
    );
    Ok(())
}

/// For a mask whose other bits ask for features, which programs may try and then do without.
pub fn check_offered(bits: impl Into<u64>, offered: u32, field: &'static str) -> Result<()> {
    let others = bits.into() & !u64::from(offered);
    require!(
        others == 0,
        EOPNOTSUPP,
        "{field} has bits {others:#x}, which this device does not offer"
    );
    Ok(())
}
