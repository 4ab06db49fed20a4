//! Typed handles to fields, so that an edit of the wrong message or kind does not compile.

use std::marker::PhantomData;

/// A field of message `M`, with one of the [`shape`]s.
pub struct Field<M, Shape> {
    pub(crate) number: u32,
    types: PhantomData<fn() -> (M, Shape)>,
}

impl<M, Shape> Field<M, Shape> {
    pub(crate) const fn new(number: u32) -> Self {
        Self {
            number,
            types: PhantomData,
        }
    }
}

/// What a field holds.
pub mod shape {
    use std::marker::PhantomData;

    /// A single message.
    pub struct One<M>(PhantomData<M>);
    /// A list of messages.
    pub struct Many<M>(PhantomData<M>);
    /// A map from string to string.
    pub struct Map;
    /// A single string.
    pub struct Text;
    /// A single `int64`.
    pub struct Int;
    /// A single `bool`.
    pub struct Flag;
    /// Anything else; it can only be cleared.
    pub struct Scalar;
}
