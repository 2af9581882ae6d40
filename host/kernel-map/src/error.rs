//! The reasons for refusing a kernel. Each is a sentence that the user can act on.

/// Why a kernel cannot be watched, or cannot be given one of the checks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file has no arm64 Linux header.
    #[error("not an uncompressed, little-endian arm64 Linux Image")]
    NotAnImage,
    /// The file has no symbol table that holds together.
    #[error("no symbol table found: the kernel must be whole and built with CONFIG_KALLSYMS")]
    NoSymbols,
    /// The symbol table lacks something that every supported kernel has.
    #[error("the kernel has no symbol `{0}`")]
    MissingSymbol(&'static str),
    /// Something is not where, or not what, the symbols imply.
    #[error("cannot find the kernel's {0}")]
    Unrecognised(&'static str),
    /// A variable is neither in the symbol table nor to be told from the code that uses it.
    #[error("cannot find the variable `{0}`, which a kernel built with CONFIG_KALLSYMS_ALL lists")]
    Unlisted(&'static str),
    /// A word that the map says Linux patches holds something that it could not have patched.
    #[error("the {kind} at {place} holds {word:#010x}, which no such site may hold")]
    Site {
        /// What sort of site it is.
        kind: &'static str,
        /// Its symbol and offset.
        place: String,
        /// What the Image has there.
        word: u32,
    },
    /// The kernel changes itself in a way that cannot be told from tampering.
    #[error("{0} cannot be told from tampering")]
    Unwatchable(&'static str),
    /// The kernel was built without an option.
    #[error("the kernel must be built with {0}")]
    Needs(&'static str),
    /// A structure is not as it is in the supported kernels.
    #[error("the kernel's types have no `{0}` of the usual size")]
    Field(&'static str),
    /// Nothing describes the kernel's structures.
    #[error("the kernel was built without CONFIG_DEBUG_INFO_BTF")]
    NoTypes,
    /// A file cannot serve as [`DebugInfo`](crate::DebugInfo).
    #[error("{0}")]
    DebugInfo(&'static str),
    /// The [`DebugInfo`](crate::DebugInfo) is not this Image's.
    #[error("its `debug_info` is from another build, since {0}")]
    OtherKernel(&'static str),
}
