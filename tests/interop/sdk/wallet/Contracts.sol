// SPDX-License-Identifier: MIT
pragma solidity ^0.8.28;

// Stand-ins for the contracts that Permit2 and Gateway payments use. Each has the interface and the signature checks
// of the deployed contract, and no constructor, since its code is set at that contract's address.
import "Token.sol";

address constant PERMIT2 = 0x000000000022D473030F116dDEE9F6B43aC78BA3;

struct TokenPermissions { address token; uint256 amount; }
struct PermitTransferFrom { TokenPermissions permitted; uint256 nonce; uint256 deadline; }
struct Eip2612Permit { uint256 value; uint256 deadline; bytes32 r; bytes32 s; uint8 v; }

/// The test token, with allowances and EIP-2612.
contract PermitToken is Token {
    mapping(address => mapping(address => uint256)) public allowance;
    mapping(address => uint256) public nonces;

    function permit(address owner, address spender, uint256 value, uint256 deadline, uint8 v, bytes32 r, bytes32 s) external {
        require(block.timestamp <= deadline, "permit expired");
        bytes32 typeHash = keccak256("Permit(address owner,address spender,uint256 value,uint256 nonce,uint256 deadline)");
        bytes32 message = keccak256(abi.encode(typeHash, owner, spender, value, nonces[owner]++, deadline));
        require(ecrecover(keccak256(abi.encodePacked("\x19\x01", domain(), message)), v, r, s) == owner, "invalid permit");
        allowance[owner][spender] = value;
    }

    function transferFrom(address from, address to, uint256 value) external {
        allowance[from][msg.sender] -= value;
        balanceOf[from] -= value;
        balanceOf[to] += value;
        emit Transfer(from, to, value);
    }
}

/// Permit2's signature transfer with a witness.
contract Permit2 {
    mapping(address => mapping(uint256 => bool)) private isNonceUsed;

    function transferWithWitness(
        PermitTransferFrom calldata permit, address to, uint256 amount, address owner,
        string calldata witnessType, bytes32 witnessHash, bytes calldata signature
    ) external {
        require(block.timestamp <= permit.deadline && amount <= permit.permitted.amount, "outside the permit");
        require(!isNonceUsed[owner][permit.nonce], "nonce already used");
        isNonceUsed[owner][permit.nonce] = true;
        string memory permissionsType = "TokenPermissions(address token,uint256 amount)";
        bytes32 typeHash = keccak256(abi.encodePacked(
            "PermitWitnessTransferFrom(TokenPermissions permitted,address spender,uint256 nonce,uint256 deadline,Witness witness)",
            permissionsType, witnessType
        ));
        bytes32 permissionsHash = keccak256(abi.encode(keccak256(bytes(permissionsType)), permit.permitted));
        bytes32 message = keccak256(abi.encode(typeHash, permissionsHash, msg.sender, permit.nonce, permit.deadline, witnessHash));
        bytes32 domainType = keccak256("EIP712Domain(string name,uint256 chainId,address verifyingContract)");
        bytes32 domain = keccak256(abi.encode(domainType, keccak256("Permit2"), block.chainid, this));
        bytes32 digest = keccak256(abi.encodePacked("\x19\x01", domain, message));
        address signer = ecrecover(digest, uint8(signature[64]), bytes32(signature[:32]), bytes32(signature[32:64]));
        require(signer == owner, "invalid signature");
        PermitToken(permit.permitted.token).transferFrom(owner, to, amount);
    }
}

/// The x402 spender contracts of both schemes, whose functions differ in their parameters.
contract Permit2Proxy {
    struct ExactWitness { address to; uint256 validAfter; }
    struct UptoWitness { address to; address facilitator; uint256 validAfter; }

    function settle(PermitTransferFrom calldata permit, address owner, ExactWitness calldata witness, bytes calldata signature) public {
        string memory witnessType = "Witness(address to,uint256 validAfter)";
        bytes32 witnessHash = keccak256(abi.encode(keccak256(bytes(witnessType)), witness));
        Permit2(PERMIT2).transferWithWitness(permit, witness.to, permit.permitted.amount, owner, witnessType, witnessHash, signature);
    }

    function settle(
        PermitTransferFrom calldata permit, uint256 amount, address owner, UptoWitness calldata witness, bytes calldata signature
    ) public {
        require(msg.sender == witness.facilitator, "wrong facilitator");
        string memory witnessType = "Witness(address to,address facilitator,uint256 validAfter)";
        bytes32 witnessHash = keccak256(abi.encode(keccak256(bytes(witnessType)), witness));
        Permit2(PERMIT2).transferWithWitness(permit, witness.to, amount, owner, witnessType, witnessHash, signature);
    }

    function settleWithPermit(
        Eip2612Permit calldata approval, PermitTransferFrom calldata permit, address owner, ExactWitness calldata witness,
        bytes calldata signature
    ) external {
        submitApproval(approval, permit.permitted, owner);
        settle(permit, owner, witness, signature);
    }

    function settleWithPermit(
        Eip2612Permit calldata approval, PermitTransferFrom calldata permit, uint256 amount, address owner,
        UptoWitness calldata witness, bytes calldata signature
    ) external {
        submitApproval(approval, permit.permitted, owner);
        settle(permit, amount, owner, witness, signature);
    }

    function submitApproval(Eip2612Permit calldata approval, TokenPermissions calldata permitted, address owner) private {
        require(approval.value == permitted.amount, "permit amount differs");
        PermitToken(permitted.token).permit(owner, PERMIT2, approval.value, approval.deadline, approval.v, approval.r, approval.s);
    }
}

/// The deposits of a Circle Gateway Wallet.
contract GatewayWallet {
    mapping(address => mapping(address => uint256)) public availableBalance;

    function setBalance(address token, address depositor, uint256 value) external {
        availableBalance[token][depositor] = value;
    }
}
