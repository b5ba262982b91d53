import CAneLlama
import Foundation

/// One call of the model.
public struct Response: Sendable {
  public enum StopReason: String, Sendable {
    case stopToken = "stop_token"
    case stopText = "stop_text"
    case maxTokens = "n_steps"
    case maxSequenceLength = "max_seq_length"
  }

  /// The answer, without reasoning or tool calls.
  public let text: String
  public let reasoning: String
  public let stopReason: StopReason
  public let promptTokens: [Int32]
  public let tokens: [Int32]
  /// Of the prompt, that the cache held already.
  public let reusedTokens: Int
  /// Of the prompt and the reply, that the cache no longer holds.
  public let evictedTokens: Int
  public let prefillCalls: Int
  public let decodeCalls: Int
  /// Of weights and of the cache, by all those calls.
  public let bytesRead: UInt64
  public let prefillSeconds: Double
  public let decodeSeconds: Double
  /// A JSON list.
  let toolCalls: String

  /// Of the model's last call.
  init(of model: OpaquePointer) throws {
    let result = ane_llama_last_result(model)
    var reply = ane_llama_reply()
    reply.size = MemoryLayout.stride(ofValue: reply)
    try check(ane_llama_last_reply(model, &reply))
    guard let reason = StopReason(rawValue: String(cString: result.stop_reason)) else {
      throw CancellationError()
    }
    text = String(bytes: result.text, count: result.text_length)
    reasoning = String(bytes: reply.reasoning, count: reply.reasoning_length)
    stopReason = reason
    promptTokens = Array(
      UnsafeBufferPointer(start: result.prompt_token_ids, count: result.prompt_token_count))
    tokens = Array(UnsafeBufferPointer(start: result.token_ids, count: result.token_count))
    reusedTokens = result.reused_tokens
    evictedTokens = ane_llama_last_evicted_tokens(model)
    prefillCalls = reply.prefill_calls
    decodeCalls = result.decode_calls
    bytesRead = reply.bytes_read
    prefillSeconds = result.prefill_seconds
    decodeSeconds = result.decode_seconds
    toolCalls = String(cString: reply.tool_calls)
  }

  func decoded<Answer: Decodable>(as type: Answer.Type) throws -> Answer {
    guard stopReason == .stopToken else {
      throw LanguageModelError.badAnswer(
        "the answer was cut short after \(tokens.count) tokens (\(stopReason)). "
          + "Raise maxTokens, or ask for less.")
    }
    do {
      return try jsonDecoder().decode(type, from: Data(text.utf8))
    } catch {
      throw LanguageModelError.badAnswer(
        "\(type) refused the answer \(text): \(error) Ask again, or give a stricter jsonSchema.")
    }
  }
}
