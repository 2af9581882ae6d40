// The PayloadHeader up to its name, which `entry!` supplies, and the link address for payload.ld.

.global PAYLOAD_START
.set PAYLOAD_START, {start}

.section .payload_header, "a"
.global payload_header
payload_header:
    .quad {magic}, {version}
    .quad payload_code, payload_main, payload_data, payload_end
