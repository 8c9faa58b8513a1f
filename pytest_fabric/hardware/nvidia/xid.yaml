# What the NVIDIA driver's error codes mean for acceptance. The classes are model-labelled, from
# NVIDIA's Xid catalogue and Fabric Manager's SXid list as leptonai/gpud carries them.
#
# class        before the run  during the load
# hardware     failed          failed           NVIDIA recommends a reset, a reboot or support
# recoverable  warning         failed
# application  warning         unknown          software can cause it, and so can a faulty GPU
# (not listed) warning         unknown
# advisory     warning         warning          corrected, with no effect on a job
# harmless     no finding      no finding
#
# A line that contains "fatal" is `hardware`. xid_rules.py reads the payloads of Xid 74, 144-150 and 154.
#
# `link: true` marks errors that a healthy device logs when the GPU at the other end is lost.

xid:
  - codes: [13]
    meaning: graphics engine exception
    class: application
    next: &application If it recurs on this GPU alone with other programs, run dcgmi diag -r 3.
  - {codes: [31], meaning: memory page fault, class: application, next: *application}
  - {codes: [11, 25, 32], meaning: invalid push buffer, class: application, next: *application}
  - {codes: [69], meaning: graphics engine class error, class: application, next: *application}
  - {codes: [66, 67], meaning: illegal access by the driver, class: application, next: *application}
  - {codes: [141], meaning: CUDA fast path error, class: application, next: *application}
  - codes: [108, 137]
    meaning: NVLink privilege error
    class: application
    link: true
    next: *application
  - codes: [60, 68, 82, 83, 84, 86, 88, 89, 96, 97, 98, 99, 100, 101, 102, 103, 104, 105, 139]
    meaning: video or image engine exception
    class: application
    next: *application
  - {codes: [43, 45], meaning: channel stopped after an application error, class: harmless}
  - {codes: [106, 107], meaning: test message, class: harmless}
  - codes: [46]
    meaning: GPU stopped processing
    class: hardware
    next: &reset Reset the GPU or reboot, then test again. If it recurs, have the GPU replaced.
  - codes: [48, 171, 172]
    meaning: double-bit ECC error
    class: hardware
    next: &memory Reset the GPU so that it remaps the memory. If it recurs, have the GPU replaced.
  - codes: [54]
    meaning: auxiliary power is not connected
    class: hardware
    next: Have the GPU's power cables checked.
  - {codes: [62, 169], meaning: microcontroller halt, class: hardware, next: *reset}
  - {codes: [63], meaning: row remapping event, class: recoverable, next: *memory}
  - codes: [64]
    meaning: row remapping failure
    class: hardware
    next: Have the GPU replaced.
  - codes: [74]
    meaning: NVLink error
    class: hardware
    link: true
    next: &nvlink Reset the GPUs. If it recurs, have the GPU reseated or the baseboard replaced.
  - codes: [79]
    meaning: fallen off the bus
    class: hardware
    next: Power-cycle the node, and have the GPU's seating, power and cooling checked.
  - codes: [92]
    meaning: high rate of single-bit ECC errors
    class: recoverable
    next: Watch the GPU's ECC counters under load, and run dcgmi diag -r 3.
  - {codes: [94], meaning: contained ECC error, class: recoverable, next: *memory}
  - {codes: [95], meaning: uncontained ECC error, class: hardware, next: *memory}
  - {codes: [109], meaning: context switch timeout, class: hardware, next: *reset}
  - {codes: [110], meaning: security fault, class: hardware, next: *reset}
  - {codes: [119], meaning: GSP timeout, class: hardware, next: *reset}
  - {codes: [120], meaning: GSP error, class: hardware, next: *reset}
  - {codes: [136], meaning: link training failed, class: hardware, next: *nvlink}
  - {codes: [140], meaning: unrecovered ECC error, class: hardware, next: *memory}
  - {codes: [143], meaning: initialisation error, class: hardware, next: *reset}
  - codes: [144, 145, 146, 147, 148, 149, 150]
    meaning: NVLink error
    class: recoverable
    link: true
    next: *nvlink
  - codes: [154]
    meaning: recovery action changed
    class: hardware
    link: true
    next: Take the action that the line names, then test again.
  - {codes: [156], meaning: resource retired, class: hardware, next: *reset}
  - {codes: [158], meaning: fatal timeout, class: hardware, next: *reset}
  - {codes: [8], meaning: GPU stopped processing, class: recoverable, next: *reset}
  - {codes: [14, 37, 38], meaning: driver or firmware error, class: recoverable, next: *reset}
  - codes: [39, 40, 41, 70, 71, 72, 75, 76, 77, 85, 126, 127, 128, 129, 130, 131, 132, 133, 134, 135]
    meaning: copy engine error
    class: recoverable
    next: *reset
  - {codes: [44], meaning: fault during a context switch, class: recoverable, next: *reset}
  - codes: [78]
    meaning: vGPU start error
    class: recoverable
    next: Install a guest driver that is compatible with the host's.
  - {codes: [80], meaning: corrupted data sent to the GPU, class: recoverable, next: *reset}
  - codes: [93]
    meaning: InfoROM wear limit exceeded
    class: advisory
    next: &support Send the vendor the output of nvidia-bug-report.sh.
  - {codes: [121], meaning: corrected C2C error, class: advisory, next: *support}
  - {codes: [142], meaning: video encoder error, class: hardware, next: *support}
  - {codes: [151], meaning: key rotation error, class: hardware, next: *reset}
  - {codes: [152, 153], meaning: DLA error, class: recoverable, next: *support}
  - {codes: [155], meaning: software-defined NVLink error, class: hardware, link: true, next: *nvlink}
  - {codes: [157], meaning: resource retirement failure, class: hardware, next: *support}
  - {codes: [159], meaning: C2C CHI non-data error, class: recoverable, next: *reset}
  - {codes: [160], meaning: memory channel retired, class: recoverable, next: *memory}
  - {codes: [161], meaning: memory channel retirement failure, class: hardware, next: *support}
  - {codes: [162], meaning: power smoothing enabled again, class: harmless}
  - {codes: [163, 165], meaning: power smoothing disabled, class: recoverable, next: *support}
  - {codes: [164], meaning: power smoothing near its end of life, class: advisory, next: *support}
  - {codes: [166, 170], meaning: confidential computing error, class: recoverable, next: *reset}
  - {codes: [167], meaning: fatal PCIe timeout, class: hardware, next: *reset}
  - {codes: [168], meaning: error in the write-protected region, class: hardware, next: *reset}
  - codes: [1, 2, 3, 4, 5, 6, 7, 9, 10, 12, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 26, 27, 28,
            29, 30, 33, 34, 35, 36, 42, 47, 49, 50, 51, 52, 53, 55, 56, 57, 58, 59, 61, 65, 73,
            81, 87, 90, 91, 111, 112, 113, 114, 115, 116, 117, 118, 122, 123, 124, 125, 138]
    meaning: a legacy code that NVIDIA's catalogue refers to support
    class: hardware
    next: *support

# Non-fatal Xid 144-150 whose error status has only bits of `mask`. The first match counts.
nvlink5:
  - {unit: SAW_MVB, mask: 0x24, class: advisory}
  - {unit: RLW_REMAP, mask: 0x300, class: advisory}
  - {unit: RLW_REMAP, mask: 0x3f, class: application}
  - {unit: RLW_RSPCOL, mask: 0x1, class: advisory}
  - {unit: RLW_RXPIPE, mask: 0x7, class: application}
  - {unit: RLW_SRC_TRACK, mask: 0x2, class: advisory}
  - {unit: RLW_TAGSTATE, mask: 0x10001, class: advisory}
  - {unit: TLW_, mask: 0x1, class: advisory}

sxid:
  - codes: [10003]
    meaning: unhandled interrupt
    class: hardware
    next: &switch Reboot the node and test again. If it recurs, have the GPU baseboard replaced.
  - codes: [10004, 10005]
    meaning: overheating
    class: recoverable
    next: Have the node's cooling checked.
  - {codes: [10001, 10002], meaning: host register access error, class: recoverable, next: *switch}
  - codes: [11012, 11021, 11022, 11023, 12021, 12023, 15008, 15011, 19049, 19055, 19057, 19059,
            19062, 19065, 19068, 19071, 24001, 24002, 24003]
    meaning: corrected ECC error
    class: harmless
  - codes: [11013, 11018, 11019, 11020, 12022, 12024, 12030, 12031, 15009, 15010, 15012, 15013,
            19047, 19048, 19054, 19056, 19058, 19060, 19061, 19063, 19064, 19066, 19067, 19069,
            19070, 24004, 24005, 24006]
    meaning: double-bit ECC or parity error
    class: hardware
    next: *switch
  - codes: [11001, 11004, 11009, 12001, 12002, 12025, 12026, 12027, 12032, 14017, 15001, 15006,
            24007]
    meaning: packet routing error or timeout
    class: recoverable
    link: true
    next: *switch
  - codes: [19084, 20009, 20012, 22012]
    meaning: link error
    class: recoverable
    link: true
    next: *nvlink
  - {codes: [12020], meaning: egress sequence error, class: hardware, next: *switch}
  - {codes: [12028], meaning: egress privilege error, class: application, link: true, next: *switch}
  - {codes: [20001], meaning: transmit replay error, class: recoverable, link: true, next: *nvlink}
  - {codes: [20034], meaning: link fault, class: recoverable, link: true, next: *nvlink}
  - {codes: [22003, 22011], meaning: link controller failure, class: hardware, next: *switch}
  - {codes: [22013], meaning: link controller request, class: harmless}
  - codes: [23001, 23002, 23003, 23004, 23005, 23006, 23007, 23008, 23009, 23010, 23011, 23012,
            23013, 23014, 23015, 23016, 23017]
    meaning: crossbar error
    class: hardware
    next: *switch
