// swift-tools-version: 6.0
import PackageDescription

// The folder `executorch` of the Python wheel. Linux needs it, and on a Mac the tests use it.
let wheel = Context.environment["ANE_LLAMA_EXECUTORCH"]

/// One of ExecuTorch's own frameworks, as its branch swiftpm-1.4.1 lists them. That release has the
/// same program format as the wheel that exports. A branch as a dependency would keep apps from
/// asking for this package by version.
func framework(_ name: String, checksum: String) -> Target {
  .binaryTarget(
    name: name, url: "https://ossci-ios.s3.amazonaws.com/executorch/\(name)-1.4.1.zip",
    checksum: checksum)
}

func runner(
  dependencies: [Target.Dependency] = [], cxx: [CXXSetting], linker: [LinkerSetting]
) -> Target {
  .target(
    name: "CAneLlama", dependencies: dependencies, path: "native/package",
    cxxSettings: cxx + [.headerSearchPath("../src")], linkerSettings: linker)
}

func onFrameworks() -> [Target] {
  [
    framework(
      "executorch", checksum: "8417045ee1761a410098d7b54a1ac0e3c227ccbdcca79bf7dfa26c0cf55f1f3d"),
    framework(
      "backend_coreml",
      checksum: "9ff34810bee54047b02dabde3c98099ebe41fa49ea35b408adb62ac06415a5ea"),
    runner(
      dependencies: ["executorch", "backend_coreml"],
      cxx: [.define("ANE_LLAMA_STATIC_COREML"), .define("ET_LOG_ENABLED", to: "0")],
      linker: [
        .linkedFramework("Accelerate"), .linkedFramework("CoreML"), .linkedLibrary("sqlite3"),
      ]),
  ]
}

func onWheel(_ folder: String) -> [Target] {
  let c10 = "\(folder)/include/executorch/runtime/core/portable_type/c10"
  let headers = ["-isystem", "\(folder)/include", "-isystem", c10]
  // Nothing refers to a backend or a kernel: each registers itself as it is loaded.
  let libraries = ["", "_backend_xnnpack", "_kernels_optimized", "_threadpool"]
  #if os(Linux)
    let linking = ["--no-as-needed"] + libraries.map { "-lexecutorch\($0)" }
  #else
    let linking = libraries.map { "-needed-lexecutorch\($0)" }
  #endif
  let paths = ["-L\(folder)/lib", "-rpath", "\(folder)/lib"]
  return [
    runner(
      cxx: [
        .define("C10_USING_CUSTOM_GENERATED_MACROS"), .define("ET_EVENT_TRACER_ENABLED"),
        .unsafeFlags(headers + ["-fopenmp-simd"]),
      ],
      linker: [.unsafeFlags((paths + linking).flatMap { ["-Xlinker", $0] })])
  ]
}

func runnerTargets() -> [Target] {
  if let wheel { return onWheel(wheel) }
  #if os(Linux)
    // The manifest must still load, for tools that only read it. The build then says what to set.
    return [runner(cxx: [.define("ANE_LLAMA_NO_EXECUTORCH")], linker: [])]
  #else
    return onFrameworks()
  #endif
}

let package = Package(
  name: "ane-llama",
  platforms: [.iOS(.v18), .macOS(.v15)],
  products: [.library(name: "AneLlama", targets: ["AneLlama"])],
  targets: runnerTargets() + [
    .target(name: "AneLlama", dependencies: ["CAneLlama"], path: "swift/Sources"),
    .executableTarget(name: "Example", dependencies: ["AneLlama"], path: "swift/Example"),
    .testTarget(name: "AneLlamaTests", dependencies: ["AneLlama"], path: "swift/Tests"),
  ],
  cxxLanguageStandard: .cxx17
)
