import Dispatch
import Foundation
import Synchronization

/// Copies of strings for C, which last as long as this does.
final class CStrings {
  private var copies: [UnsafeMutablePointer<CChar>] = []

  func copy(_ text: String?) throws -> UnsafePointer<CChar>? {
    guard let text else { return nil }
    guard !text.utf8.contains(0) else {
      throw LanguageModelError.badArgument("a prompt, stop text or path holds a NUL. Leave it out.")
    }
    let copy = UnsafeMutablePointer<CChar>.allocate(capacity: text.utf8.count + 1)
    text.withCString { copy.initialize(from: $0, count: text.utf8.count + 1) }
    copies.append(copy)
    return UnsafePointer(copy)
  }

  deinit {
    for copy in copies { copy.deallocate() }
  }
}

extension String {
  init(bytes: UnsafePointer<CChar>?, count: Int) {
    self.init(decoding: UnsafeRawBufferPointer(start: bytes, count: count), as: UTF8.self)
  }

  /// As a JSON string.
  var quoted: String {
    let escaped = unicodeScalars.map { scalar in
      if scalar == "\"" || scalar == "\\" { return "\\\(scalar)" }
      return scalar < " " ? String(format: "\\u%04x", scalar.value) : String(scalar)
    }
    return "\"\(escaped.joined())\""
  }
}

/// From keys and JSON values. The order is kept, since the model reads and writes in it.
func jsonObject(_ members: [(String, String)]) -> String {
  "{\(members.map { "\($0.quoted): \($1)" }.joined(separator: ", "))}"
}

func jsonList(_ items: [String]) -> String { "[\(items.joined(separator: ", "))]" }

/// What a C callback's context points to.
final class Context<Listener> {
  let listener: Listener
  let cancellation: Cancellation

  init(_ listener: Listener, _ cancellation: Cancellation) {
    self.listener = listener
    self.cancellation = cancellation
  }

  var pointer: UnsafeMutableRawPointer { Unmanaged.passUnretained(self).toOpaque() }

  /// Returns whether to go on.
  static func notify(_ pointer: UnsafeMutableRawPointer?, _ call: (Listener) -> Void) -> Bool {
    guard let pointer else { return true }
    let context = Unmanaged<Context>.fromOpaque(pointer).takeUnretainedValue()
    call(context.listener)
    return !context.cancellation.isRequested
  }
}

final class Cancellation: Sendable {
  private let flag = Atomic(false)

  var isRequested: Bool { flag.load(ordering: .relaxed) }
  func request() { flag.store(true, ordering: .relaxed) }
}

extension DispatchQueue {
  /// Runs work that blocks, off the main thread and off the threads that tasks share.
  func perform<Value: Sendable>(
    _ work: @escaping @Sendable (Cancellation) throws -> Value
  ) async throws -> Value {
    let cancellation = Cancellation()
    return try await withTaskCancellationHandler {
      try await withCheckedThrowingContinuation { continuation in
        self.async {
          guard !cancellation.isRequested else {
            return continuation.resume(throwing: CancellationError())
          }
          continuation.resume(with: Result { try work(cancellation) })
        }
      }
    } onCancel: {
      cancellation.request()
    }
  }
}

/// The work is cancelled when its reader is, or lets go of the stream.
func fragments(
  of work: @escaping @Sendable (@escaping @Sendable (String) -> Void) async throws -> Void
) -> AsyncThrowingStream<String, any Error> {
  AsyncThrowingStream { continuation in
    let task = Task {
      do {
        try await work { continuation.yield($0) }
        continuation.finish()
      } catch {
        continuation.finish(throwing: error)
      }
    }
    continuation.onTermination = { _ in task.cancel() }
  }
}
