// Saving and loading the FP and SIMD registers, to or from the FpSimd at x0.

.arch_extension fp
.arch_extension simd

.macro fpsimd_registers op
    \op     {{v0.2d-v3.2d}}, [x0], #64
    \op     {{v4.2d-v7.2d}}, [x0], #64
    \op     {{v8.2d-v11.2d}}, [x0], #64
    \op     {{v12.2d-v15.2d}}, [x0], #64
    \op     {{v16.2d-v19.2d}}, [x0], #64
    \op     {{v20.2d-v23.2d}}, [x0], #64
    \op     {{v24.2d-v27.2d}}, [x0], #64
    \op     {{v28.2d-v31.2d}}, [x0], #64
.endm

.text
.globl save_fpsimd
save_fpsimd:
    fpsimd_registers st1
    mrs     x1, fpcr
    mrs     x2, fpsr
    stp     x1, x2, [x0]
    ret

.globl load_fpsimd
load_fpsimd:
    fpsimd_registers ld1
    ldp     x1, x2, [x0]
    msr     fpcr, x1
    msr     fpsr, x2
    ret
