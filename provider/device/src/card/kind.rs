//! The kinds of verbs object.

use std::any::Any;

/// In the order in which a closing context destroys them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Qp,
    Window,
    Ah,
    Srq,
    Cq,
    Region,
    Pd,
}

impl Kind {
    pub const ALL: [Self; 7] = [
        Self::Qp,
        Self::Window,
        Self::Ah,
        Self::Srq,
        Self::Cq,
        Self::Region,
        Self::Pd,
    ];
}

pub trait Object: Any {
    const KIND: Kind;
}
