//! Protection domains.

use super::{Card, Context, Kind, Object};
use crate::Result;

pub struct Pd {
    pub(super) handle: u32,
}

impl Object for Pd {
    const KIND: Kind = Kind::Pd;
}

impl Card {
    pub fn alloc_pd(&mut self, context: &Context) -> Result<u32> {
        Ok(self.objects.add(context, |handle| Ok(Pd { handle }))?.0)
    }
}
