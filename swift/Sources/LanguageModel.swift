import CAneLlama
import Foundation

/// A .pte that `ane-llama export` wrote. Calls from any task are served one at a time, and each
/// feeds only what it does not share with the last.
public final class LanguageModel: Sendable {
  public enum ComputeUnits: String, Sendable {
    case cpuAndNeuralEngine = "cpu_and_ne"
    case cpuOnly = "cpu_only"
    case cpuAndGPU = "cpu_and_gpu"
    case all
  }

  public struct Info: Sendable {
    public let vocabularySize: Int
    /// How many tokens the cache holds. Of a longer text, some are evicted.
    public let cacheSize: Int
    /// "coreml" or "xnnpack".
    public let backend: String
    /// Those that it may use. `placement()` tells which it does.
    public let computeUnits: ComputeUnits
    public let hasChat: Bool
    /// Whether its chat template has a place for tools.
    public let hasTools: Bool
  }

  public let info: Info
  /// Where Core ML's compiled pieces are kept. Once the model is closed, it is safe to delete.
  public let compiledPieces: URL

  private let handle: Handle
  private let queue = DispatchQueue(label: "ane-llama", qos: .userInitiated)

  /// Core ML's first load compiles the model, which can take minutes.
  /// - Parameters:
  ///   - draftModel: A much smaller file of the same family, for more tokens per call.
  ///   - computeUnits: Nil is the file's.
  ///   - cacheDirectory: For the compiled pieces. Nil is in the app's caches.
  ///   - verifiesChecksum: False only for a file that the app's signature covers.
  ///   - progress: Gets a fraction from 0 to 1, off the main thread.
  public init(
    contentsOf url: URL, draftModel: URL? = nil, computeUnits: ComputeUnits? = nil,
    cacheDirectory: URL? = nil, verifiesChecksum: Bool = true,
    progress: (@Sendable (Double) -> Void)? = nil
  ) async throws {
    typealias Progress = Context<(@Sendable (Double) -> Void)?>
    let path = try url.filePath()
    (handle, compiledPieces) = try await queue.perform { cancellation in
      let pieces = folderOfPieces(for: url, units: computeUnits, in: cacheDirectory)
      let strings = CStrings()
      let context = Progress(progress, cancellation)
      defer { withExtendedLifetime((strings, context)) {} }
      var options = ane_llama_open_options()
      options.size = MemoryLayout.stride(ofValue: options)
      options.compute_units = try strings.copy(computeUnits?.rawValue)
      options.cache_directory = try strings.copy(pieces.filePath())
      options.skip_checksum = !verifiesChecksum
      options.draft_model = try strings.copy(draftModel?.filePath())
      options.context = context.pointer
      options.progress = { fraction, context in Progress.notify(context) { $0?(fraction) } }
      var opened: OpaquePointer?
      try check(ane_llama_open_with(try strings.copy(path), &options, &opened))
      return (Handle(opened!), pieces)
    }
    var found = ane_llama_info()
    found.size = MemoryLayout.stride(ofValue: found)
    try check(ane_llama_model_info(handle.pointer, &found))
    info = Info(
      vocabularySize: found.vocab_size, cacheSize: found.cache_size,
      backend: String(cString: found.backend),
      computeUnits: ComputeUnits(rawValue: String(cString: found.compute_units)) ?? .all,
      hasChat: found.has_chat, hasTools: found.has_tools)
  }

  /// Continues a plain prompt. With a JSON schema, the text is JSON that fits it.
  public func generate(
    _ prompt: String, options: GenerationOptions = .init(), jsonSchema: String? = nil
  ) async throws -> Response {
    try await respond(to: Request(prompt: prompt, options: options, jsonSchema: jsonSchema))
  }

  public func stream(
    _ prompt: String, options: GenerationOptions = .init()
  ) -> AsyncThrowingStream<String, any Error> {
    fragments { show in
      let request = Request(prompt: prompt, options: options, listener: Listener(onText: show))
      _ = try await self.respond(to: request)
    }
  }

  /// As plain text, or else as `generate` reads a prompt: with special tokens, and with BOS.
  public func tokenize(_ text: String, asPrompt: Bool = false) throws -> [Int32] {
    try filled(guess: text.utf8.count + 1) { ids, count in
      ane_llama_tokenize(
        handle.pointer, text, text.utf8.count, asPrompt, ids.baseAddress, ids.count, &count)
    }
  }

  public func detokenize(_ ids: [Int32]) throws -> String {
    let bytes: [CChar] = try filled(guess: 0) { text, count in
      ane_llama_detokenize(handle.pointer, ids, ids.count, text.baseAddress, text.count, &count)
    }
    return String(bytes: bytes, count: bytes.count)
  }

  /// Empties the cache.
  public func reset() async throws {
    try await queue.perform { [handle] _ in try check(ane_llama_reset(handle.pointer)) }
  }

  /// Writes all that the cache holds, so that a later launch need not feed it again.
  public func saveState(to url: URL) async throws {
    try await queue.perform { [handle] _ in
      try check(ane_llama_save_state(handle.pointer, try url.filePath()))
    }
  }

  /// Python's `save_state` writes the same file.
  public func loadState(from url: URL) async throws {
    try await queue.perform { [handle] _ in
      try check(ane_llama_load_state(handle.pointer, try url.filePath()))
    }
  }

  func respond(to request: Request) async throws -> Response {
    try await queue.perform { [handle] in try request.run(on: handle.pointer, until: $0) }
  }
}

/// The C library refuses overlapping calls, and the model's queue makes none.
private final class Handle: @unchecked Sendable {
  let pointer: OpaquePointer

  init(_ pointer: OpaquePointer) { self.pointer = pointer }
  deinit { ane_llama_close(pointer) }
}

/// From a C function that gives the whole count, however little fits.
private func filled<Value: Numeric>(
  guess: Int, by fill: (UnsafeMutableBufferPointer<Value>, inout Int) -> ane_llama_status
) throws -> [Value] {
  var values = [Value](repeating: 0, count: guess)
  var count = 0
  try check(values.withUnsafeMutableBufferPointer { fill($0, &count) })
  return count <= guess ? Array(values.prefix(count)) : try filled(guess: count, by: fill)
}

extension URL {
  fileprivate func filePath() throws -> String {
    if isFileURL { return path }
    throw LanguageModelError.badArgument("\(self) is not a file. Download it, and give its place.")
  }
}
