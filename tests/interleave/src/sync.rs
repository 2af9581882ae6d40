//! What stands in for `core::sync`.

pub mod atomic {
    //! Atomics whose every access is a step. They have only the methods that the searched crates use.

    use core::sync::atomic as real;
    pub use core::sync::atomic::Ordering;

    use crate::Bug;
    use crate::thread::{self, Access, Request};

    #[track_caller]
    fn in_force(order: Ordering) -> Ordering {
        if Bug::Unordered.is_here() {
            Ordering::Relaxed
        } else {
            order
        }
    }

    /// As [`core::sync::atomic::fence`].
    #[track_caller]
    pub fn fence(order: Ordering) {
        thread::request(Request::Fence(in_force(order)));
        real::fence(order);
    }

    macro_rules! atomic {
        ($name:ident, $type:ty, $($update:ident)*) => {
            #[doc = concat!("As [`core::sync::atomic::", stringify!($name), "`].")]
            #[derive(Debug, Default)]
            #[repr(transparent)]
            pub struct $name(real::$name);

            #[allow(missing_docs)]
            impl $name {
                pub const fn new(value: $type) -> Self {
                    Self(real::$name::new(value))
                }

                /// # Safety
                ///
                /// As for the real one.
                #[allow(unsafe_code)]
                pub unsafe fn from_ptr<'a>(pointer: *mut $type) -> &'a Self {
                    // SAFETY: it has the real one's layout, and the caller promises the rest.
                    unsafe { &*pointer.cast() }
                }

                #[track_caller]
                pub fn load(&self, order: Ordering) -> $type {
                    self.step(Access::Load, order);
                    self.0.load(order)
                }

                #[track_caller]
                pub fn store(&self, value: $type, order: Ordering) {
                    if !Bug::NoStores.is_here() {
                        self.step(Access::Store, order);
                        self.0.store(value, order);
                    }
                }

                $(
                    #[track_caller]
                    pub fn $update(&self, value: $type, order: Ordering) -> $type {
                        if Bug::Torn.is_here() {
                            let old = self.load(Ordering::SeqCst);
                            self.step(Access::Store, order);
                            self.0.store(old, Ordering::SeqCst);
                        } else {
                            self.step(Access::Update, order);
                        }
                        self.0.$update(value, order)
                    }
                )*

                #[track_caller]
                pub fn compare_exchange(&self, old: $type, new: $type, order: Ordering, failure: Ordering) -> Result<$type, $type> {
                    self.step(Access::Update, order);
                    self.0.compare_exchange(old, new, order, failure)
                }

                #[track_caller]
                fn step(&self, access: Access, order: Ordering) {
                    thread::step(self.0.as_ptr().addr(), access, in_force(order));
                }
            }
        };
    }

    atomic!(AtomicBool, bool, swap fetch_and fetch_or);
    atomic!(AtomicU8, u8, swap fetch_and fetch_or fetch_add fetch_sub);
    atomic!(AtomicU32, u32, swap fetch_and fetch_or fetch_add fetch_sub);
    atomic!(AtomicU64, u64, swap fetch_and fetch_or fetch_add fetch_sub);
    atomic!(AtomicUsize, usize, swap fetch_and fetch_or fetch_add fetch_sub);
}
