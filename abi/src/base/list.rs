//! Lists of bounded length that are read in place: a `u64` count, then an array of fixed size.
//!
//! The count may be anything. One that exceeds the capacity reads as a full list.

/// Declares a list of bounded length that is stored in place.
macro_rules! list {
    ($(#[$doc:meta])* $name:ident: [$item:ty; $capacity:expr]) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, zerocopy::FromBytes, zerocopy::IntoBytes)]
        #[derive(zerocopy::Immutable, zerocopy::KnownLayout)]
        #[repr(C)]
        pub struct $name {
            len: u64,
            items: [$item; $capacity],
        }

        impl $name {
            /// The most items that fit.
            pub const CAPACITY: usize = $capacity;

            /// Appends `item`, or returns `None` if the list is full.
            #[must_use]
            pub fn push(&mut self, item: $item) -> Option<()> {
                *self.items.get_mut(self.len as usize)? = item;
                self.len += 1;
                Some(())
            }
        }

        impl core::ops::Deref for $name {
            type Target = [$item];

            fn deref(&self) -> &[$item] {
                &self.items[..(self.len as usize).min($capacity)]
            }
        }
    };
}

pub(crate) use list;
