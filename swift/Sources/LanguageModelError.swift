import CAneLlama
import Foundation

/// Each has a message that names the cause and the way out. Cancelling throws `CancellationError`.
public enum LanguageModelError: Error, Equatable, LocalizedError, CustomStringConvertible {
  case badArgument(String)
  /// The file is missing, damaged or cut off.
  case badFile(String)
  /// An older format, or a backend, tokenizer or template that this build lacks.
  case unsupported(String)
  /// The prompt, the instructions or the last turn leave no room for a reply.
  case tooLong(String)
  case outOfMemory(String)
  /// The model could not load or run.
  case failed(String)
  /// A saved prompt is damaged, or another model made it. It may be saved again.
  case stalePrompt(String)
  /// The model wrote a call that cannot be used, or would not stop calling.
  case badToolCall(String)
  /// A typed answer was cut short, or its type refused it.
  case badAnswer(String)

  public var description: String {
    switch self {
    case .badArgument(let message), .badFile(let message), .unsupported(let message),
      .tooLong(let message), .outOfMemory(let message), .failed(let message),
      .stalePrompt(let message), .badToolCall(let message), .badAnswer(let message):
      message
    }
  }

  public var errorDescription: String? { description }
}

/// Call it on the thread that got the status, which holds the message.
func check(_ status: ane_llama_status) throws {
  guard status != ANE_LLAMA_OK else { return }
  let message = String(cString: ane_llama_error())
  switch status {
  case ANE_LLAMA_BAD_ARGUMENT: throw LanguageModelError.badArgument(message)
  case ANE_LLAMA_BAD_FILE: throw LanguageModelError.badFile(message)
  case ANE_LLAMA_UNSUPPORTED: throw LanguageModelError.unsupported(message)
  case ANE_LLAMA_TOO_LONG: throw LanguageModelError.tooLong(message)
  case ANE_LLAMA_OUT_OF_MEMORY: throw LanguageModelError.outOfMemory(message)
  case ANE_LLAMA_STALE_PROMPT: throw LanguageModelError.stalePrompt(message)
  case ANE_LLAMA_BAD_CALL: throw LanguageModelError.badToolCall(message)
  case ANE_LLAMA_CANCELLED: throw CancellationError()
  default: throw LanguageModelError.failed(message)
  }
}
