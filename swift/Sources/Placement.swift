import Foundation

#if canImport(CoreML)
  import CoreML
#endif

/// Where the matrix products run, which read the weights and take the time. Core ML moves them off
/// the Neural Engine without a word.
public enum Placement: Equatable, Sendable {
  case neuralEngine
  /// Some or all are on the CPU or the GPU.
  case fellBack(reason: String)

  init(products: Int, onNeuralEngine: Int) {
    guard onNeuralEngine < products else {
      self = .neuralEngine
      return
    }
    self = .fellBack(
      reason: "Core ML put \(products - onNeuralEngine) of \(products) matrix products on the CPU "
        + "or the GPU. `ane-llama inspect` on the file names the likely cause.")
  }
}

extension LanguageModel {
  /// Asks Core ML for its plan of each piece, which may take as long as loading does.
  public func placement() async throws -> Placement {
    guard info.backend == "coreml" else {
      return .fellBack(reason: "the file is for the CPU. Export it with `--backend coreml`.")
    }
    guard [.cpuAndNeuralEngine, .all].contains(info.computeUnits) else {
      return .fellBack(reason: "the compute units are \(info.computeUnits.rawValue).")
    }
    #if canImport(CoreML)
      return try await plannedPlacement()
    #else
      return .fellBack(reason: "this system has no Core ML.")
    #endif
  }
}

/// One for each export and choice of units, so that all the pieces in it are this model's.
func folderOfPieces(for file: URL, units: LanguageModel.ComputeUnits?, in parent: URL?) -> URL {
  let caches = FileManager.default.urls(for: .cachesDirectory, in: .userDomainMask).first
  let root = parent ?? (caches ?? .temporaryDirectory).appending(path: "ane-llama")
  return root.appending(path: "\(storedChecksum(of: file) ?? "model")-\(units?.rawValue ?? "own")")
}

/// Nil for a file that the runner is about to refuse, with its reason.
private func storedChecksum(of file: URL) -> String? {
  let digits = 8
  let isRegular = try? file.resolvingSymlinksInPath().resourceValues(forKeys: [.isRegularFileKey])
    .isRegularFile
  guard isRegular == true, let data = try? Data(contentsOf: file, options: .alwaysMapped),
    let mark = data.range(of: Data("file-crc32:".utf8))
  else { return nil }
  let text = String(decoding: data[mark.upperBound...].prefix(digits), as: UTF8.self)
  return text.allSatisfy(\.isHexDigit) ? text : nil
}

#if canImport(CoreML)
  extension LanguageModel {
    private func plannedPlacement() async throws -> Placement {
      guard MLComputeDevice.allComputeDevices.contains(where: \.isNeuralEngine) else {
        return .fellBack(reason: "this device has no Neural Engine, or is a simulator.")
      }
      let configuration = MLModelConfiguration()
      configuration.computeUnits = info.computeUnits == .all ? .all : .cpuAndNeuralEngine
      let folder = compiledPieces.appending(path: "models")
      let files = try? FileManager.default.contentsOfDirectory(
        at: folder, includingPropertiesForKeys: nil)
      var devices: [MLComputeDevice] = []
      for piece in files ?? [] where piece.pathExtension == "mlmodelc" {
        let plan = try await MLComputePlan.load(contentsOf: piece, configuration: configuration)
        guard case .program(let program) = plan.modelStructure else { continue }
        let operations = program.functions.values.flatMap(\.block.operations)
        devices += operations.filter(\.isProduct).compactMap {
          plan.deviceUsage(for: $0)?.preferred
        }
      }
      guard !devices.isEmpty else {
        throw LanguageModelError.failed("\(folder.path) holds no compiled piece. Open it again.")
      }
      let placed = devices.filter(\.isNeuralEngine).count
      return Placement(products: devices.count, onNeuralEngine: placed)
    }
  }

  extension MLComputeDevice {
    fileprivate var isNeuralEngine: Bool {
      if case .neuralEngine = self { true } else { false }
    }
  }

  extension MLModelStructure.Program.Operation {
    /// Its name is like ios18.linear.
    fileprivate var isProduct: Bool {
      ["linear", "conv", "matmul"].contains(operatorName.split(separator: ".").last ?? "")
    }
  }
#endif
