version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
  except:
    # Generate and GenerateStream share their messages, so that deltas add up to the unary answer.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
